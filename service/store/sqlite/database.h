// Owners for SQLite's handles.
#pragma once

#include <dirent.h>

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace healthpill::store::sqlite {

// The current row of a query. Columns are read from left to right.
class Row {
 public:
  explicit Row(sqlite3_stmt* statement) : statement_(statement) {}

  int64_t Int();
  std::optional<int64_t> OptionalInt();
  bool Flag() { return Int() != 0; }
  uint8_t Byte() { return static_cast<uint8_t>(Int()); }
  std::optional<bool> OptionalFlag();
  double Real();  // SQLite keeps NaN as NULL, which this turns back.
  std::string Text();
  std::optional<std::string> OptionalText();

 private:
  bool IsNull() const;

  sqlite3_stmt* statement_;
  int column_ = 0;
};

// Bytes that are no text. Row::Text reads them.
struct Blob {
  std::string_view bytes;
};

// Sets a statement's parameters from left to right. Text is not copied.
class Binder {
 public:
  explicit Binder(sqlite3_stmt* statement) : statement_(statement) {}

  template <class... Values>
  void operator()(const Values&... values) {
    (Bind(values), ...);
  }

 private:
  void Bind(std::string_view text);
  void Bind(Blob blob);
  void Bind(int64_t value);
  void Bind(double value);
  void Bind(std::nullopt_t);
  void Bind(std::integral auto value) { Bind(static_cast<int64_t>(value)); }

  template <class T>
  void Bind(const std::optional<T>& value) {
    value ? Bind(*value) : Bind(std::nullopt);
  }

  sqlite3_stmt* statement_;
  int index_ = 0;
};

// A connection, for one thread at a time.
//
// The first error sticks, and statements do nothing until it is taken. So a piece of work is
// written straight through, and checked once.
class Database {
 public:
  enum class Access { kRead, kWrite };

  static absl::StatusOr<Database> Open(const std::filesystem::path& path, Access access);

  // Runs statements that have no parameters.
  void RunScript(const char* sql);

  // Calls `visit` with each Row. `sql` is prepared once and remembered by its address, so it must
  // live as long as the connection.
  template <class Visitor, class... Parameters>
  void ForEach(const char* sql, Visitor visit, const Parameters&... parameters) {
    sqlite3_stmt* statement = Prepare(sql);
    if (statement == nullptr) return;
    Binder{statement}(parameters...);
    while (Step(statement)) visit(Row(statement));
  }

  // Runs a statement whose parameters `bind` gives to a Binder, in as many calls as it likes.
  template <class Bind>
  void RunWith(const char* sql, Bind bind) {
    sqlite3_stmt* statement = Prepare(sql);
    if (statement == nullptr) return;
    bind(Binder{statement});
    Step(statement);
  }

  template <class... Parameters>
  void Run(const char* sql, const Parameters&... parameters) {
    ForEach(sql, [](Row) {}, parameters...);
  }

  // The first column of the last row, or 0.
  template <class... Parameters>
  int64_t Int(const char* sql, const Parameters&... parameters) {
    int64_t value = 0;
    ForEach(sql, [&](Row row) { value = row.Int(); }, parameters...);
    return value;
  }

  // Runs `work` with the right to write: all of it or nothing.
  absl::Status Transact(absl::FunctionRef<void()> work);

  // The queries between these share one view of the file, and one lock. They may nest.
  void BeginReading();
  void EndReading();

  // Moves what the log holds into the main file and empties it, as far as others allow at once.
  void Checkpoint();

  // By the last statement.
  int changed_rows() const;

  // For what SQLite itself does not notice.
  void NoteDamage(std::string_view what);

  // Returns the error, if any, and clears it.
  absl::Status TakeStatus() { return std::exchange(status_, absl::OkStatus()); }

  // `result`, unless there was an error.
  template <class T>
  absl::StatusOr<T> Checked(T result) {
    if (!status_.ok()) return TakeStatus();
    return result;
  }

 private:
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
    void operator()(DIR* folder) const;
  };

  // Before 3.51.3, SQLite can lose pages if one connection commits as another begins a checkpoint.
  // So writers take turns at both, by a lock on the file's folder.
  bool TakeTurn();
  void EndTurn();

  sqlite3_stmt* Prepare(const char* sql);
  bool Step(sqlite3_stmt* statement);
  void Check(int result);

  std::unique_ptr<DIR, Closer> folder_;  // Only of a writer.
  std::unique_ptr<sqlite3, Closer> connection_;
  std::unordered_map<const char*, std::unique_ptr<sqlite3_stmt, Closer>> statements_;
  absl::Status status_;
};

}  // namespace healthpill::store::sqlite
