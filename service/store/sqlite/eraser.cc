#include "service/store/sqlite/eraser.h"

#include <fmt/format.h>

#include <chrono>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "kernels/status_macros.h"
#include "service/store/sqlite/schema.h"

namespace healthpill::store::sqlite {
namespace {

constexpr int64_t kRecordsInATurn = 20'000;  // Some 30 ms of work.
constexpr int64_t kNamesInATurn = 5000;
constexpr int64_t kCostOfAStep = 10;
constexpr int64_t kBytesBesideAName = 80;  // In its row and its index.
constexpr auto kPauseBetweenTurns = std::chrono::milliseconds(3);

}  // namespace

absl::StatusOr<Eraser> Eraser::Open(const std::filesystem::path& logdir) {
  HP_ASSIGN_OR_RETURN(Database database,
                      OpenExisting(logdir / kFileName, Database::Access::kWrite));
  return Eraser(std::move(database));
}

absl::StatusOr<int64_t> Eraser::Bytes() {
  return database_.Checked(database_.Int("PRAGMA page_count") * database_.Int("PRAGMA page_size"));
}

absl::Status Eraser::Thin(const StoredAttempt& attempt, std::span<const StoredStep> steps) {
  while (!steps.empty()) {
    HP_RETURN_IF_ERROR(TakeTurn([&] {
      int64_t records = 0;
      size_t count = 0;
      for (; count < steps.size() && records < kRecordsInATurn; ++count) {
        const int64_t step = steps[count].number;
        database_.Run("DELETE FROM records WHERE attempt_id = ? AND step = ?", attempt.id, step);
        records += database_.changed_rows() + kCostOfAStep;
        database_.Run("DELETE FROM leaps WHERE attempt_id = ? AND step = ?", attempt.id, step);
        if (HasFindings(database_)) {
          database_.Run("DELETE FROM findings WHERE attempt_id = ? AND found_step = ?", attempt.id,
                        step);
        }
        // The last step of a stretch stays, empty, since it tells how often its graph had run.
        database_.Run(
            "DELETE FROM steps WHERE attempt_id = ?1 AND step = ?2 AND graph IS "
            "(SELECT graph FROM steps WHERE attempt_id = ?1 AND step > ?2 ORDER BY step LIMIT 1)",
            attempt.id, step);
        database_.Run(
            "UPDATE steps SET records = 0, bad_records = 0, pattern = 0 "
            "WHERE attempt_id = ? AND step = ?",
            attempt.id, step);
      }
      database_.Run(
          "UPDATE attempts SET thinned_steps = thinned_steps + ? WHERE id = ? AND thinned_steps >= "
          "0",
          count, attempt.id);
      steps = steps.subspan(count);
    }));
  }
  return absl::OkStatus();
}

absl::Status Eraser::EraseRun(AttemptSpan attempts, Reader& reader) {
  HP_RETURN_IF_ERROR(TakeTurn([&] {
    for (const StoredAttempt& attempt : attempts) {
      database_.Run("UPDATE attempts SET thinned_steps = ? WHERE id = ?",
                    StoredAttempt::kPartlyDeleted, attempt.id);
    }
  }));
  for (const StoredAttempt& attempt : attempts) {
    // A run whose steps are damaged goes in one turn.
    HP_RETURN_IF_ERROR(Thin(attempt, reader.Steps(attempt).value_or(std::vector<StoredStep>())));
    HP_RETURN_IF_ERROR(TakeTurn([&] {
      std::vector tables = {"records", "leaps",      "steps",   "graphs",
                            "nodes",   "tracebacks", "sources", "rejects"};
      if (HasFindings(database_)) tables.insert(tables.end(), {"findings", "facts"});
      for (const char* table : tables) {
        database_.RunScript(
            fmt::format("DELETE FROM {} WHERE attempt_id = {}", table, attempt.id).c_str());
      }
      database_.Run("DELETE FROM attempts WHERE id = ?", attempt.id);
      database_.Run(
          "DELETE FROM tensors WHERE run = ?1 AND NOT EXISTS (SELECT 1 FROM attempts WHERE run = "
          "?1)",
          attempt.run);
    }));
  }
  database_.Checkpoint();
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Eraser::BytesOfNames() {
  return database_.Checked(database_.Int(
      "SELECT ifnull(sum(length(run) + 2 * length(name)), 0) + ? * count(*) FROM tensors",
      kBytesBesideAName));
}

// The records are read without the writer's lock, and with it only those that have come since.
absl::Status Eraser::EraseUnusedNames() {
  absl::flat_hash_map<std::pair<int64_t, int64_t>, int64_t> records_read;  // By attempt and step.
  absl::flat_hash_set<int64_t> used;
  const auto read_new_records = [&] {
    database_.ForEach("SELECT attempt_id, step, records FROM steps", [&](Row row) {
      const std::pair key{row.Int(), row.Int()};
      const int64_t records = row.Int();
      if (std::exchange(records_read[key], records) == records) return;
      database_.ForEach(
          "SELECT tensor_id FROM records WHERE attempt_id = ? AND step = ?",
          [&](Row record) { used.insert(record.Int()); }, key.first, key.second);
    });
  };
  read_new_records();
  std::vector<int64_t> ids;
  database_.ForEach("SELECT id FROM tensors", [&](Row row) { ids.push_back(row.Int()); });
  HP_RETURN_IF_ERROR(database_.TakeStatus());
  std::erase_if(ids, [&](int64_t id) { return used.contains(id); });
  while (!ids.empty()) {
    HP_RETURN_IF_ERROR(TakeTurn([&] {
      read_new_records();
      for (int64_t left = kNamesInATurn; left > 0 && !ids.empty(); --left, ids.pop_back()) {
        if (!used.contains(ids.back())) EraseName(ids.back());
      }
    }));
  }
  return absl::OkStatus();
}

// With the nodes that describe it, if it is the last of its name.
void Eraser::EraseName(int64_t id) {
  std::string run;
  std::string name;
  database_.ForEach(
      "DELETE FROM tensors WHERE id = ? RETURNING run, name",
      [&](Row row) {
        run = row.Text();
        name = row.Text();
      },
      id);
  if (database_.Int("SELECT count(*) FROM tensors WHERE run = ? AND name = ?", run, name) > 0)
    return;
  database_.Run(
      "DELETE FROM nodes WHERE attempt_id IN (SELECT id FROM attempts WHERE run = ?) AND graph = 0 "
      "AND name = ?",
      run, name);
  database_.Run(
      "DELETE FROM tracebacks WHERE attempt_id IN (SELECT id FROM attempts WHERE run = ?) AND node "
      "= ?",
      run, name);
}

absl::Status Eraser::TakeTurn(absl::FunctionRef<void()> work) {
  std::this_thread::sleep_for(kPauseBetweenTurns);
  return database_.Transact([&] {
    work();
    database_.Run("PRAGMA incremental_vacuum");
  });
}

}  // namespace healthpill::store::sqlite
