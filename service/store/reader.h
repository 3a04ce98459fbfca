// Queries the store, whether or not a server is writing to it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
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
  // On the server's clock.
  int64_t first_write_us = 0;
  int64_t last_write_us = 0;
  Drops drops;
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

// A record that has non-finite values, as the index knows it.
struct BadRecord {
  int64_t tensor_id;
  const Record* tensor;  // With only device, name, role and dtype. It lives as long as the reader.
  Kinds kinds;
};

// The least that there is to know of a record.
struct Glance {
  int64_t tensor_id;
  int64_t order;
  std::optional<double> magnitude;  // If it has finite values.
};

// Both ends count.
struct Interval {
  int64_t first = std::numeric_limits<int64_t>::min();
  int64_t last = std::numeric_limits<int64_t>::max();
};

// A tensor whose magnitude leapt far above all that it had been.
struct Leap {
  Record record;
  double earlier_peak;
};

struct RecordFilter {
  std::optional<int64_t> step;
  NamePattern tensor;
  bool only_bad = false;
  std::optional<Role> role;
  Interval steps;  // Unless there is a `step`.
};

// For one thread at a time. No lock is held between calls or during a callback, so a reader that
// dawdles does not hold up the writer.
class Reader {
 public:
  static absl::StatusOr<Reader> Open(const std::filesystem::path& logdir);

  // Many small queries run much faster inside one of these, and agree with each other. Keep it
  // briefly: meanwhile the writer's log can only grow.
  sqlite::Database::ReadScope Consistently() { return sqlite::Database::ReadScope(database_); }

  // By run, rank and number.
  absl::StatusOr<std::vector<StoredAttempt>> Attempts();

  // In ascending order, from the step numbered `first`.
  absl::StatusOr<std::vector<StoredStep>> Steps(
      const StoredAttempt& attempt, int64_t first = std::numeric_limits<int64_t>::min());
  absl::StatusOr<std::optional<int64_t>> LastStep(const StoredAttempt& attempt);

  // Calls `visit` for each step that has matching records, with those in their order.
  using StepVisitor = std::function<void(const StoredStep&, const std::vector<Record>&)>;
  absl::Status ForEachStep(const StoredAttempt& attempt, const RecordFilter& filter,
                           const StepVisitor& visit);

  // In their order.
  absl::StatusOr<std::vector<Record>> Records(const StoredAttempt& attempt, int64_t step);

  // None of these reads the other records.
  absl::StatusOr<std::vector<BadRecord>> BadRecords(const StoredAttempt& attempt, int64_t step,
                                                    Interval tensor_ids = {});
  absl::StatusOr<std::vector<Leap>> Leaps(const StoredAttempt& attempt);
  absl::StatusOr<std::vector<int64_t>> StepsWithLeaps(const StoredAttempt& attempt);

  absl::StatusOr<std::vector<Glance>> Glances(const StoredAttempt& attempt, int64_t step,
                                              Interval tensor_ids = {});

  // With only device, name, role and dtype.
  absl::StatusOr<std::vector<Record>> Tensors(const std::string& run);
  absl::StatusOr<Record> Tensor(int64_t id) { return database_.Checked(TensorById(id)); }

  absl::StatusOr<std::vector<Graph>> Graphs(const StoredAttempt& attempt, int64_t first = 0);

  // Empty if the trainer sent none.
  absl::StatusOr<std::vector<Frame>> Frames(const StoredAttempt& attempt, const std::string& node);
  absl::StatusOr<std::optional<std::string>> Source(const StoredAttempt& attempt,
                                                    const std::string& path);

  absl::StatusOr<std::vector<RejectGroup>> Rejects(const StoredAttempt& attempt);

 private:
  explicit Reader(sqlite::Database database) : database_(std::move(database)) {}

  // These leave any error in database_.
  std::vector<StoredStep> StepsBetween(int64_t attempt_id, int64_t first, int64_t last);
  std::vector<std::pair<int64_t, int64_t>> IdRanges(const std::string& run,
                                                    const RecordFilter& filter);
  void AppendRecords(int64_t attempt_id, int64_t step, int64_t first_tensor, int64_t last_tensor,
                     std::vector<Record>& records);
  const Record& TensorById(int64_t id);

  sqlite::Database database_;
  std::unordered_map<int64_t, Record> tensors_;  // A cache, with the fields of the tensors table.
};

}  // namespace healthpill::store
