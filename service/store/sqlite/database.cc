#include "service/store/sqlite/database.h"

#include <fmt/format.h>
#include <sqlite3.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <limits>
#include <thread>

#include "absl/strings/str_replace.h"

namespace healthpill::store::sqlite {

namespace {

// SQLite's own handler sleeps for ever longer, and so misses the gaps that a busy writer leaves.
int WaitForLock(void* /*context*/, int tries) {
  constexpr int kMostTries = 4000;
  std::this_thread::sleep_for(std::chrono::microseconds(500));
  return tries < kMostTries ? 1 : 0;
}

// SQLite keeps the log's index in a file beside it, which a read-only copy may lack and cannot be
// given. Nothing can be writing to such a copy, so it needs no locks, and the index can be in
// memory.
bool IsFrozenCopy(const std::filesystem::path& file) {
  return ::access((file.string() + "-shm").c_str(), F_OK) != 0 &&
         ::access(file.parent_path().c_str(), W_OK) != 0;
}

std::string UriOf(const std::string& file, bool is_frozen) {
  std::string uri =
      "file://" + absl::StrReplaceAll(file, {{"%", "%25"}, {"?", "%3F"}, {"#", "%23"}});
  if (!is_frozen) return uri;
  return uri + (::access((file + "-wal").c_str(), F_OK) == 0 ? "?vfs=unix-none" : "?immutable=1");
}

}  // namespace

bool Row::IsNull() const { return sqlite3_column_type(statement_, column_) == SQLITE_NULL; }

int64_t Row::Int() { return sqlite3_column_int64(statement_, column_++); }

std::optional<int64_t> Row::OptionalInt() {
  const bool null = IsNull();
  const int64_t value = Int();
  return null ? std::nullopt : std::optional(value);
}

std::optional<bool> Row::OptionalFlag() {
  const std::optional<int64_t> flag = OptionalInt();
  return flag ? std::optional(*flag != 0) : std::nullopt;
}

double Row::Real() {
  const bool null = IsNull();
  const double value = sqlite3_column_double(statement_, column_++);
  return null ? std::numeric_limits<double>::quiet_NaN() : value;
}

std::string Row::Text() {
  const auto* text = static_cast<const char*>(sqlite3_column_blob(statement_, column_));
  const int bytes = sqlite3_column_bytes(statement_, column_++);
  return text == nullptr ? std::string() : std::string(text, bytes);
}

std::optional<std::string> Row::OptionalText() {
  const bool null = IsNull();
  std::string text = Text();
  return null ? std::nullopt : std::optional(std::move(text));
}

void Database::Closer::operator()(sqlite3* connection) const { sqlite3_close_v2(connection); }
void Database::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }
void Database::Closer::operator()(DIR* folder) const { closedir(folder); }

absl::StatusOr<Database> Database::Open(const std::filesystem::path& path, Access access) {
  const int mode =
      access == Access::kRead ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE;
  const std::string file = std::filesystem::absolute(path);
  const bool is_frozen = access == Access::kRead && IsFrozenCopy(file);
  sqlite3* connection = nullptr;
  const int result = sqlite3_open_v2(UriOf(file, is_frozen).c_str(), &connection,
                                     mode | SQLITE_OPEN_NOMUTEX | SQLITE_OPEN_URI, nullptr);
  Database database;
  database.connection_.reset(connection);
  if (result != SQLITE_OK) {
    return absl::UnavailableError(
        fmt::format("cannot open {:?}: {}", file, sqlite3_errmsg(connection)));
  }
  // SQLite falls back to reading, and would fail only at the first write.
  if (access == Access::kWrite && sqlite3_db_readonly(connection, "main") == 1) {
    return absl::PermissionDeniedError(
        fmt::format("{:?} is read-only; pick another folder with --logdir", file));
  }
  if (access == Access::kWrite)
    database.folder_.reset(opendir(std::filesystem::path(file).parent_path().c_str()));
  if (is_frozen) database.RunScript("PRAGMA locking_mode = EXCLUSIVE");
  sqlite3_busy_handler(connection, WaitForLock, nullptr);
  // With the log's files left in place, a reader needs no right to write to the folder.
  int persist = 1;
  sqlite3_file_control(connection, "main", SQLITE_FCNTL_PERSIST_WAL, &persist);
  return database;
}

void Database::RunScript(const char* sql) {
  if (status_.ok()) Check(sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr));
}

int Database::changed_rows() const { return sqlite3_changes(connection_.get()); }

sqlite3_stmt* Database::Prepare(const char* sql) {
  if (!status_.ok()) return nullptr;
  auto& cached = statements_[sql];
  if (!cached) {
    sqlite3_stmt* statement = nullptr;
    Check(sqlite3_prepare_v3(connection_.get(), sql, -1, SQLITE_PREPARE_PERSISTENT, &statement,
                             nullptr));
    cached.reset(statement);
  }
  return cached.get();
}

bool Database::Step(sqlite3_stmt* statement) {
  if (sqlite3_step(statement) == SQLITE_ROW) return true;
  Check(sqlite3_reset(statement));
  return false;
}

void Database::Check(int result) {
  if (result == SQLITE_OK) return;
  status_.Update(
      absl::InternalError(fmt::format("{:?}: {}", sqlite3_db_filename(connection_.get(), "main"),
                                      sqlite3_errmsg(connection_.get()))));
}

void Database::NoteDamage(std::string_view what) {
  status_.Update(absl::DataLossError(
      fmt::format("{:?} is damaged: {}", sqlite3_db_filename(connection_.get(), "main"), what)));
}

bool Database::TakeTurn() {
  for (int tries = 0;
       folder_ && flock(dirfd(folder_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
       ++tries) {
    if (WaitForLock(nullptr, tries) == 0) return false;
  }
  return true;
}

void Database::EndTurn() {
  if (folder_) flock(dirfd(folder_.get()), LOCK_UN);
}

absl::Status Database::Transact(absl::FunctionRef<void()> work) {
  if (!TakeTurn()) {
    return absl::UnavailableError(fmt::format("{:?}: another writer has locked it",
                                              sqlite3_db_filename(connection_.get(), "main")));
  }
  Run("BEGIN IMMEDIATE");
  work();
  Run("COMMIT");
  absl::Status status = TakeStatus();
  if (!status.ok()) {
    Run("ROLLBACK");
    TakeStatus().IgnoreError();  // SQLite may have rolled back by itself.
  }
  EndTurn();
  return status;
}

// Not through Run, which does nothing after an error.
void Database::BeginReading() {
  sqlite3_exec(connection_.get(), "SAVEPOINT reading", nullptr, nullptr, nullptr);
}

void Database::EndReading() {
  sqlite3_exec(connection_.get(), "RELEASE reading", nullptr, nullptr, nullptr);
}

void Database::Checkpoint() {
  if (!TakeTurn()) return;
  sqlite3_busy_handler(connection_.get(), nullptr, nullptr);
  RunScript("PRAGMA wal_checkpoint(TRUNCATE)");
  TakeStatus().IgnoreError();  // The log is as safe a place.
  sqlite3_busy_handler(connection_.get(), WaitForLock, nullptr);
  EndTurn();
}

void Binder::Bind(Blob blob) {
  sqlite3_bind_blob64(statement_, ++index_, blob.bytes.data(), blob.bytes.size(), SQLITE_STATIC);
}
void Binder::Bind(std::string_view text) {
  sqlite3_bind_text64(statement_, ++index_, text.empty() ? "" : text.data(), text.size(),
                      SQLITE_STATIC, SQLITE_UTF8);
}
void Binder::Bind(int64_t value) { sqlite3_bind_int64(statement_, ++index_, value); }
void Binder::Bind(double value) { sqlite3_bind_double(statement_, ++index_, value); }
void Binder::Bind(std::nullopt_t /*null*/) { sqlite3_bind_null(statement_, ++index_); }

}  // namespace healthpill::store::sqlite
