// Queries the store, whether or not a server is writing to it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/name_pattern.h"
#include "service/store/record.h"
#include "service/store/sqlite.h"

namespace healthpill::store {

struct StoredAttempt : Attempt {
  int64_t id = 0;
  int64_t last_write_us = 0;  // On the server's clock.
};

struct StoredStep : Step {
  int64_t records = 0;
  int64_t bad_records = 0;  // Those with a NaN or an Inf.
};

// Rejects of one attempt that have the same tensor and reason.
struct RejectGroup {
  Reject first;
  int64_t count = 0;
};

struct RecordFilter {
  std::optional<int64_t> step;
  NamePattern tensor;
  bool only_bad = false;
};

// For one thread at a time. No lock is held between calls or during a callback, so a reader that
// dawdles does not hold up the writer.
class Reader {
 public:
  static absl::StatusOr<Reader> Open(const std::filesystem::path& logdir);

  // By run, rank and number.
  absl::StatusOr<std::vector<StoredAttempt>> Attempts();

  // In ascending order.
  absl::StatusOr<std::vector<StoredStep>> Steps(const StoredAttempt& attempt);
  absl::StatusOr<std::optional<int64_t>> LastStep(const StoredAttempt& attempt);

  // Calls `visit` for each step that has matching records, with those in their order.
  using StepVisitor = std::function<void(const StoredStep&, const std::vector<Record>&)>;
  absl::Status ForEachStep(const StoredAttempt& attempt, const RecordFilter& filter,
                           const StepVisitor& visit);

  absl::StatusOr<std::vector<Graph>> Graphs(const StoredAttempt& attempt);

  // Empty if the trainer sent none.
  absl::StatusOr<std::vector<Frame>> Frames(const StoredAttempt& attempt, const std::string& node);
  absl::StatusOr<std::optional<std::string>> Source(const StoredAttempt& attempt,
                                                    const std::string& path);

  absl::StatusOr<std::vector<RejectGroup>> Rejects(const StoredAttempt& attempt);

 private:
  explicit Reader(sqlite::Database database) : database_(std::move(database)) {}

  // These leave any error in database_.
  std::vector<StoredStep> StepsBetween(int64_t attempt_id, int64_t first, int64_t last);
  void AppendRecords(int64_t attempt_id, int64_t step, int64_t first_tensor, int64_t last_tensor,
                     std::vector<Record>& records);
  const Record& TensorById(int64_t id);

  sqlite::Database database_;
  std::unordered_map<int64_t, Record> tensors_;  // A cache, with the fields of the tensors table.
};

}  // namespace healthpill::store
