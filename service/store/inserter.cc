#include "service/store/inserter.h"

#include <fmt/format.h>
#include <sys/file.h>

#include <cerrno>
#include <chrono>
#include <system_error>

#include "kernels/status_macros.h"
#include "service/store/schema.h"

namespace healthpill::store {
namespace {

constexpr size_t kMostCachedTensors = size_t{1} << 18;

int64_t NowInMicroseconds() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

}  // namespace

absl::StatusOr<Inserter> Inserter::Open(const std::filesystem::path& logdir) {
  std::error_code error;
  std::filesystem::create_directories(logdir, error);
  Lock lock(std::fopen((logdir / "healthpill.lock").c_str(), "ae"), &std::fclose);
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
  step_totals_.clear();
  if (tensor_ids_.size() > kMostCachedTensors) tensor_ids_.clear();

  database_.Run("BEGIN IMMEDIATE");
  for (const Item& item : items) {
    const int64_t id = AttemptId(*item.attempt);
    std::visit(
        [&]<class Kind>(const Kind& entry) {
          if constexpr (std::is_same_v<Kind, Record>) {
            Add(id, item.attempt->run, entry);
          } else {
            Add(id, entry);
          }
        },
        item.entry);
  }
  for (const auto& [key, totals] : step_totals_) {
    database_.Run(
        "INSERT INTO steps (attempt_id, step, iteration, records, bad_records) VALUES (?1, ?2, ?2, "
        "?3, ?4) "
        "ON CONFLICT DO UPDATE SET records = records + ?3, bad_records = bad_records + ?4",
        key.first, key.second, totals.records, totals.bad_records);
  }
  database_.Run("COMMIT");

  absl::Status status = database_.TakeStatus();
  if (!status.ok()) {
    tensor_ids_.clear();
    database_.Run("ROLLBACK");
    database_.TakeStatus().IgnoreError();  // SQLite may have rolled back by itself.
  }
  return status;
}

int64_t Inserter::AttemptId(const Attempt& attempt) {
  int64_t& id = attempt_ids_[&attempt];
  if (id == 0) {
    id = database_.Int(
        "INSERT INTO attempts (run, rank, attempt, sender, named, every, watch, last_write_us) "
        "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) "
        "ON CONFLICT DO UPDATE SET every = ?6, watch = ?7, last_write_us = ?8 RETURNING id",
        attempt.run, attempt.rank, attempt.number, attempt.sender, attempt.named, attempt.every,
        attempt.watch, NowInMicroseconds());
  }
  return id;
}

int64_t Inserter::TensorId(const std::string& run, const Record& record) {
  const std::string_view dtype = record.dtype ? Name(*record.dtype) : "";
  tensor_key_.clear();
  for (const std::string_view part : {std::string_view(run), std::string_view(record.tensor),
                                      std::string_view(record.device), Name(record.role), dtype}) {
    const size_t size = part.size();  // Names may hold any byte, so no separator would do.
    tensor_key_.append(reinterpret_cast<const char*>(&size), sizeof size).append(part);
  }
  int64_t& id = tensor_ids_[tensor_key_];
  if (id == 0) {
    id = database_.Int(
        "INSERT INTO tensors (run, name, device, role, dtype) VALUES (?1, ?2, ?3, ?4, ?5) "
        "ON CONFLICT DO UPDATE SET run = run RETURNING id",
        run, record.tensor, record.device, Name(record.role), dtype);
  }
  return id;
}

void Inserter::Add(int64_t attempt_id, const std::string& run, const Record& record) {
  const int64_t tensor_id = TensorId(run, record);
  const std::optional<std::string> shape =
      record.shape ? std::optional(EncodeShape(*record.shape)) : std::nullopt;
  if (const auto* pill = std::get_if<Pill>(&record.summary)) {
    database_.Run(
        "INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        attempt_id, record.step, tensor_id, record.order, record.wall_time_us, shape, pill->nan,
        pill->count, pill->neg_inf, pill->negative, pill->zero, pill->positive, pill->pos_inf,
        pill->min, pill->max, pill->mean, pill->variance);
  } else {
    const auto* count = std::get_if<NanCount>(&record.summary);
    database_.Run(
        "INSERT OR IGNORE INTO records (attempt_id, step, tensor_id, \"order\", wall_time_us, "
        "shape, nan) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        attempt_id, record.step, tensor_id, record.order, record.wall_time_us, shape,
        count != nullptr ? std::optional(count->nan) : std::nullopt);
  }
  if (database_.changed_rows() == 0) return;  // It was sent before.
  StepTotals& totals = step_totals_[{attempt_id, record.step}];
  ++totals.records;
  totals.bad_records += HasNonFinite(record.summary) ? 1 : 0;
}

void Inserter::Add(int64_t attempt_id, const Step& step) {
  database_.Run(
      "INSERT INTO steps (attempt_id, step, iteration, global_step, graph, ended) VALUES (?1, ?2, "
      "?3, ?4, ?5, ?6) "
      "ON CONFLICT DO UPDATE SET iteration = ?3, global_step = ?4, graph = ?5, ended = ?6",
      attempt_id, step.number, step.iteration, step.global_step, step.graph, step.ended);
}

void Inserter::Add(int64_t attempt_id, const Graph& graph) {
  database_.Run("REPLACE INTO graphs VALUES (?, ?, ?)", attempt_id, graph.number, graph.signature);
  for (const Node& node : graph.nodes) {
    database_.Run("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?, ?)", attempt_id, graph.number,
                  node.name, node.op, EncodeNames(node.inputs), EncodeNames(node.gates));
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
  database_.Run("INSERT INTO rejects VALUES (?, ?, ?, ?)", attempt_id, reject.step, reject.tensor,
                reject.reason);
}

}  // namespace healthpill::store
