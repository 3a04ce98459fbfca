// The reading side of a store, whether or not a server is writing to it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/statusor.h"
#include "service/model/name_pattern.h"
#include "service/model/record.h"
#include "service/model/step_counts.h"

namespace healthpill::store {

// Both ends count.
struct Interval {
  int64_t first = std::numeric_limits<int64_t>::min();
  int64_t last = std::numeric_limits<int64_t>::max();

  bool empty() const { return first > last; }
  bool contains(int64_t number) const { return first <= number && number <= last; }
};

inline Interval Intersection(Interval a, Interval b) {
  return {std::max(a.first, b.first), std::min(a.last, b.last)};
}

struct StoredAttempt : Attempt {
  int64_t id = 0;
  // On the server's clock, or on the trainer's if it wrote a file.
  int64_t first_write_us = 0;
  int64_t last_write_us = 0;
  Drops drops;
  Gap gap;                    // All of them as one.
  int64_t thinned_steps = 0;  // Removed to keep the store small, or kPartlyDeleted.

  static constexpr int64_t kPartlyDeleted = -1;
};

using AttemptSpan = std::span<const StoredAttempt>;

// The attempts must be in a reader's order.
std::vector<AttemptSpan> SplitByRun(AttemptSpan attempts);
std::vector<AttemptSpan> SplitByRank(AttemptSpan of_run);

struct StoredStep : Step, StepCounts {};

struct StepKey {
  const StoredAttempt* attempt;
  int64_t step;
};

// A run's tensors by id, which is below 2^53. Device, name, role and dtype are set, and in SQLite
// the shard.
using Tensors = std::map<int64_t, Record>;

// Ascending. Nothing stands for all.
using TensorIds = std::optional<std::vector<int64_t>>;

// Rejects of one attempt that have the same tensor and reason.
struct RejectGroup {
  Reject first;
  int64_t count = 0;
};

// A record with non-finite values, without its pill.
struct BadRecord {
  int64_t tensor_id;
  const Record* tensor;  // In the reader's Tensors.
  Kinds kinds;
};

// A record's magnitude, without the rest of its pill.
struct MagnitudeSample {
  int64_t tensor_id;
  int64_t order;
  std::optional<double> magnitude;  // If it has finite values.
};

// Format 1 kept these in place of findings: records far above their tensor's earlier peak.
struct Format1Spike {
  Record record;
  double earlier_peak;
};

// Some steps of one attempt, summed up.
struct Digest {
  uint64_t part = 0;
  int64_t steps = 0;
  Interval numbers;
  int64_t records = 0;
  int64_t bad_records = 0;
  Interval bad_numbers;    // Of the steps with bad records, if there are any.
  double worst_share = 0;  // Of a step's records that are bad.
  bool skipped = false;    // Whether the trainer says so of any step.

  // Takes steps in ascending order: `first`, and those like it that have the next numbers.
  void Add(const StoredStep& first, int64_t count = 1);
};

// The steps of one attempt that differ in nothing but their numbers and iterations.
struct StepGroup {
  StoredStep step;  // The first of the steps.
  int64_t count = 0;
  int64_t last_number = 0;
  int64_t last_iteration = 0;
  uint64_t checksum = 0;  // The sum of a hash of each one's number and iteration.
};

struct RecordFilter {
  std::optional<int64_t> step;
  NamePattern tensor;
  bool only_bad = false;
  std::optional<Role> role;
  Interval steps;  // Unless there is a `step`.

  Interval numbers() const { return step ? Interval{*step, *step} : steps; }
};

// For one thread at a time. No lock is held between calls or during a callback, so a reader that
// dawdles does not hold up the writer.
//
// A query may be a round trip to another machine, so most take many attempts or steps, and give a
// list for each of them, in the same order. One may be given twice.
class Reader {
 public:
  template <class T>
  using Lists = absl::StatusOr<std::vector<std::vector<T>>>;

  virtual ~Reader() = default;

  // Where a store can, it makes the queries in this scope faster, and agree with each other. Keep
  // it briefly. Scopes may nest.
  auto Consistently() {
    BeginView();
    return absl::Cleanup([this] { EndView(); });
  }

  // The attempts of one run or of all, sorted by run, rank and number.
  virtual absl::StatusOr<std::vector<StoredAttempt>> AttemptsOf(
      const std::optional<std::string>& run) = 0;
  absl::StatusOr<std::vector<StoredAttempt>> Attempts() { return AttemptsOf(std::nullopt); }

  // In ascending order.
  virtual Lists<StoredStep> StepsOfEach(AttemptSpan attempts, Interval numbers) = 0;
  absl::StatusOr<std::vector<StoredStep>> Steps(const StoredAttempt& attempt,
                                                Interval numbers = {});

  // Cuts the attempts into groups, each with few enough of these steps to be listed at once.
  absl::StatusOr<std::vector<AttemptSpan>> SplitBySteps(AttemptSpan attempts, Interval numbers);

  // In any order.
  virtual Lists<StepGroup> GroupSteps(AttemptSpan attempts) = 0;

  // Cuts the interval into parts of `part_width` step numbers, and gives a digest of each part that
  // has steps, in ascending order.
  static constexpr uint64_t kOnePart = std::numeric_limits<uint64_t>::max();
  virtual Lists<Digest> Digests(AttemptSpan attempts, Interval steps, uint64_t part_width) = 0;
  absl::StatusOr<int64_t> CountRecords(AttemptSpan attempts, Interval steps = {});

  // In their order.
  virtual Lists<Record> RecordsOfEach(std::span<const StepKey> steps, const TensorIds& tensors,
                                      bool only_bad) = 0;
  absl::StatusOr<std::vector<Record>> Records(const StoredAttempt& attempt, int64_t step);

  // Calls `visit` for each step that has matching records, by attempt and then by step.
  using StepVisitor =
      std::function<void(const StoredAttempt&, const StoredStep&, const std::vector<Record>&)>;
  absl::Status ForEachStep(AttemptSpan attempts, const RecordFilter& filter,
                           const StepVisitor& visit);

  // In any order.
  virtual Lists<MagnitudeSample> Magnitudes(std::span<const StepKey> steps,
                                            const TensorIds& tensors) = 0;
  virtual Lists<BadRecord> BadRecordsOfEach(std::span<const StepKey> steps,
                                            const TensorIds& tensors) = 0;
  absl::StatusOr<std::vector<BadRecord>> BadRecords(const StoredAttempt& attempt, int64_t step);

  // By step and order. Unconfirmed findings that ended before the step `since` are left out.
  virtual Lists<Finding> Findings(AttemptSpan attempts, int64_t since) = 0;
  virtual Lists<Format1Spike> Format1Spikes(AttemptSpan attempts) = 0;

  // By step.
  virtual Lists<Fact> Facts(AttemptSpan attempts) = 0;

  // The tensors live as long as the reader.
  virtual absl::StatusOr<const Tensors*> TensorsOf(const std::string& run) = 0;
  absl::StatusOr<TensorIds> MatchingTensors(const std::string& run, const RecordFilter& filter);

  // Graphs from the number `first` on, sorted by number, with their nodes sorted by name.
  virtual absl::StatusOr<std::vector<Graph>> Graphs(const StoredAttempt& attempt,
                                                    int64_t first) = 0;

  // Empty if the trainer sent none.
  virtual absl::StatusOr<std::vector<Frame>> Frames(const StoredAttempt& attempt,
                                                    const std::string& node) = 0;
  virtual absl::StatusOr<std::optional<std::string>> Source(const StoredAttempt& attempt,
                                                            const std::string& path) = 0;

  // In the order in which they first came.
  virtual Lists<RejectGroup> Rejects(AttemptSpan attempts) = 0;
  absl::StatusOr<int64_t> CountRejects(AttemptSpan attempts);

 private:
  virtual void BeginView() {}
  virtual void EndView() {}

  absl::Status VisitSteps(AttemptSpan attempts, const RecordFilter& filter,
                          const TensorIds& tensors, const StepVisitor& visit);
};

}  // namespace healthpill::store
