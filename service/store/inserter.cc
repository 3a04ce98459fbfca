#include "service/store/inserter.h"

#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <system_error>
#include <tuple>

#include "kernels/status_macros.h"
#include "service/store/schema.h"

namespace healthpill::store {
namespace {

constexpr size_t kMostCachedTensors = size_t{1} << 18;
constexpr size_t kRowsInAStatement = 32;
constexpr size_t kMostPeaks = size_t{1} << 20;

int64_t NowInMicroseconds() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

std::string InsertRecordsSql(size_t rows) {
  const std::vector<std::string_view> values(rows,
                                             "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)");
  return fmt::format("INSERT OR IGNORE INTO records VALUES {}", fmt::join(values, ", "));
}

// `shape` holds the text of the record's shape until the statement has run.
void BindRecord(sqlite::Binder& bind, int64_t attempt_id, int64_t tensor_id, const Record& record,
                std::string& shape) {
  bind(attempt_id, record.step, tensor_id, record.order, record.wall_time_us);
  if (record.shape) shape = EncodeShape(*record.shape);
  bind(record.shape ? std::optional<std::string_view>(shape) : std::nullopt);
  if (const auto* pill = std::get_if<Pill>(&record.summary)) {
    bind(pill->nan, pill->count, pill->neg_inf, pill->negative, pill->zero, pill->positive,
         pill->pos_inf);
    bind(pill->min, pill->max, pill->mean, pill->variance);
    return;
  }
  const auto* count = std::get_if<NanCount>(&record.summary);
  bind(count != nullptr ? std::optional(count->nan) : std::nullopt);
  constexpr int kOtherPillFields = 10;
  for (int field = 0; field < kOtherPillFields; ++field) bind(std::nullopt);
}

}  // namespace

absl::StatusOr<Inserter> Inserter::Open(const std::filesystem::path& logdir) {
  std::error_code error;
  std::filesystem::create_directories(logdir, error);
  Lock lock(std::fopen((logdir / kLockName).c_str(), "ae"), &std::fclose);
  if (!lock) {
    const std::string cause = error ? error.message() : std::generic_category().message(errno);
    return absl::PermissionDeniedError(fmt::format(
        "cannot write to {:?}: {}; pick another folder with --logdir", logdir.string(), cause));
  }
  if (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::AlreadyExistsError(fmt::format(
        "another healthpill is writing to {:?}; stop it, or pick another folder with --logdir",
        logdir.string()));
  }
  HP_ASSIGN_OR_RETURN(sqlite::Database database, OpenForWriting(logdir));
  return Inserter(std::move(lock), std::move(database));
}

absl::Status Inserter::Insert(std::span<const Item> items) {
  attempt_ids_.clear();

  if (tensor_ids_.size() > kMostCachedTensors) tensor_ids_.clear();
  if (peaks_.size() > kMostPeaks) peaks_.clear();

  database_.Run("BEGIN IMMEDIATE");
  std::vector<RecordRow> rows;
  for (const Item& item : items) {
    const int64_t id = AttemptId(*item.attempt);
    std::visit(
        [&]<class Kind>(const Kind& entry) {
          if constexpr (std::is_same_v<Kind, Record>) {
            rows.push_back({id, TensorId(item.attempt->run, entry), &entry});
          } else {
            Add(id, entry);
          }
        },
        item.entry);
  }
  AddRecords(std::move(rows));
  database_.Run("COMMIT");

  absl::Status status = database_.TakeStatus();
  if (!status.ok()) {
    // Ids may be given out again.
    tensor_ids_.clear();
    peaks_.clear();
    database_.Run("ROLLBACK");
    database_.TakeStatus().IgnoreError();  // SQLite may have rolled back by itself.
  }
  return status;
}

absl::StatusOr<AttemptCounts> Inserter::CountAttempts() {
  AttemptCounts counts;
  database_.ForEach("SELECT run, rank, max(attempt) + 1 FROM attempts GROUP BY run, rank",
                    [&](sqlite::Row row) {
                      const AttemptCounts::key_type key{row.Text(), row.Int()};
                      counts[key] = row.Int();
                    });
  return database_.Checked(std::move(counts));
}

void Inserter::Checkpoint() {
  database_.RunScript("PRAGMA journal_size_limit = 0; PRAGMA wal_checkpoint(PASSIVE)");
  database_.TakeStatus().IgnoreError();  // The log is as safe a place.
}

int64_t Inserter::AttemptId(const Attempt& attempt) {
  int64_t& id = attempt_ids_[&attempt];
  if (id == 0) {
    id = database_.Int(
        "INSERT INTO attempts (run, rank, attempt, sender, named, every, watch, filters_itself, "
        "send_every, first_write_us, last_write_us) "
        "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?10) "
        "ON CONFLICT DO UPDATE SET every = ?6, watch = ?7, last_write_us = ?10 RETURNING id",
        attempt.run, attempt.rank, attempt.number, attempt.sender, attempt.named, attempt.every,
        attempt.watch, attempt.filters_itself, attempt.send_every, NowInMicroseconds());
  }
  return id;
}

int64_t Inserter::TensorId(const std::string& run, const Record& record) {
  const std::string_view dtype = record.dtype ? Name(*record.dtype) : "";
  const std::string shard = EncodeShard(record.shard);
  tensor_key_.clear();
  for (const std::string_view part :
       {std::string_view(run), std::string_view(record.tensor), std::string_view(record.device),
        Name(record.role), dtype, std::string_view(shard)}) {
    const size_t size = part.size();  // Names may hold any byte, so no separator would do.
    tensor_key_.append(reinterpret_cast<const char*>(&size), sizeof size).append(part);
  }
  int64_t& id = tensor_ids_[tensor_key_];
  if (id == 0) {
    id = database_.Int(
        "INSERT INTO tensors (run, name, device, role, dtype, shard) VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT DO UPDATE SET run = run RETURNING id",
        run, record.tensor, record.device, Name(record.role), dtype, shard);
  }
  return id;
}

// In the order of the table's key, so that SQLite appends.
void Inserter::AddRecords(std::vector<RecordRow> rows) {
  std::ranges::sort(rows, {}, [](const RecordRow& row) {
    return std::tuple(row.attempt_id, row.record->step, row.tensor_id, row.record->order);
  });
  for (auto first = rows.begin(); first != rows.end();) {
    const auto last = std::find_if(first, rows.end(), [&](const RecordRow& row) {
      return row.attempt_id != first->attempt_id || row.record->step != first->record->step;
    });
    AddRecordsOfOneStep({first, last});
    first = last;
  }
}

void Inserter::AddRecordsOfOneStep(std::span<const RecordRow> rows) {
  // With many rows to a statement, SQLite keeps its place in the table from one to the next.
  static const std::string kInsertOne = InsertRecordsSql(1);
  static const std::string kInsertMany = InsertRecordsSql(kRowsInAStatement);
  std::array<std::string, kRowsInAStatement> shapes;
  size_t inserted = 0;
  for (std::span left = rows; !left.empty();) {
    const size_t count = left.size() >= kRowsInAStatement ? kRowsInAStatement : 1;
    database_.RunWith((count == 1 ? kInsertOne : kInsertMany).c_str(), [&](sqlite::Binder bind) {
      for (size_t i = 0; i < count; ++i) {
        BindRecord(bind, left[i].attempt_id, left[i].tensor_id, *left[i].record, shapes[i]);
      }
    });
    inserted += database_.changed_rows();
    left = left.subspan(count);
  }
  for (const RecordRow& row : rows) NoteLeap(row);

  const int64_t attempt_id = rows[0].attempt_id;
  const int64_t step = rows[0].record->step;
  database_.Run(
      "INSERT INTO steps (attempt_id, step, iteration, records, bad_records) VALUES (?1, ?2, ?2, "
      "?3, ?4) "
      "ON CONFLICT DO UPDATE SET records = records + ?3, bad_records = bad_records + ?4",
      attempt_id, step, inserted, std::ranges::count_if(rows, [](const RecordRow& row) {
        return HasNonFinite(row.record->summary);
      }));
  if (inserted == rows.size()) return;
  // Some had been sent before, and we cannot tell which.
  database_.Run(
      "UPDATE steps SET bad_records = (SELECT count(*) FROM records WHERE attempt_id = ?1 AND step "
      "= ?2 "
      "AND (nan > 0 OR neg_inf > 0 OR pos_inf > 0)) WHERE attempt_id = ?1 AND step = ?2",
      attempt_id, step);
}

// Finding these afterwards would mean reading every record.
void Inserter::NoteLeap(const RecordRow& row) {
  const Record& record = *row.record;
  const double magnitude = Magnitude(record.summary);
  if (magnitude == 0 || !record.dtype || !IsFloating(*record.dtype)) return;
  Peak& peak = peaks_[{row.attempt_id, row.tensor_id}];
  if (peak.steps >= kStepsBeforeALeap && magnitude >= kLeapFactor * peak.magnitude) {
    database_.Run("INSERT OR IGNORE INTO leaps VALUES (?, ?, ?, ?)", row.attempt_id, record.step,
                  row.tensor_id, peak.magnitude);
  }
  peak = {std::max(peak.magnitude, magnitude), record.step,
          peak.steps + (peak.steps == 0 || peak.step != record.step ? 1 : 0)};
}

void Inserter::Add(int64_t attempt_id, const Step& step) {
  database_.Run(
      "INSERT INTO steps (attempt_id, step, iteration, global_step, graph, ended, skipped, "
      "filtered) "
      "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) "
      "ON CONFLICT DO UPDATE SET iteration = ?3, global_step = ?4, graph = ?5, ended = ?6, skipped "
      "= ?7, filtered = ?8",
      attempt_id, step.number, step.iteration, step.global_step, step.graph, step.ended,
      step.skipped, step.filtered);
}

void Inserter::Add(int64_t attempt_id, const Graph& graph) {
  database_.Run("REPLACE INTO graphs VALUES (?, ?, ?, ?)", attempt_id, graph.number,
                graph.signature, graph.is_outline);
  for (const Node& node : graph.nodes) {
    database_.Run("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?)", attempt_id, graph.number,
                  node.name, node.op, EncodeNames(node.inputs), node.watched,
                  EncodeNames(node.gates), EncodeNames(node.through));
  }
}

void Inserter::Add(int64_t attempt_id, const Traceback& traceback) {
  database_.Run("REPLACE INTO tracebacks VALUES (?, ?, ?)", attempt_id, traceback.node,
                EncodeFrames(traceback.frames));
}

void Inserter::Add(int64_t attempt_id, const SourceFile& file) {
  database_.Run("REPLACE INTO sources VALUES (?, ?, ?)", attempt_id, file.path, file.text);
}

void Inserter::Add(int64_t attempt_id, const Reject& reject) {
  database_.Run("INSERT OR IGNORE INTO rejects VALUES (?, ?, ?, ?, ?)", attempt_id, reject.step,
                reject.order, reject.tensor, reject.reason);
}

void Inserter::Add(int64_t attempt_id, const Drops& drops) {
  database_.Run(
      "UPDATE attempts SET dropped_steps = max(dropped_steps, ?), "
      "dropped_records = max(dropped_records, ?) WHERE id = ?",
      drops.steps, drops.records, attempt_id);
}

}  // namespace healthpill::store
