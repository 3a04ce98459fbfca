// One rank's steps across its restarts: each step from the latest attempt that has it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/reader.h"

namespace healthpill::diagnosis {

// A stretch of steps that all come from one attempt.
struct Segment {
  store::StoredAttempt attempt;
  store::Interval steps;
};

class Timeline {
 public:
  // One for each rank, in ascending order. `attempts` are those of one run, in the reader's order.
  // Steps that are not `within` are left out.
  static absl::StatusOr<std::vector<Timeline>> OfRanks(store::Reader& reader,
                                                       store::AttemptSpan attempts,
                                                       store::Interval within = {});

  int64_t rank() const { return latest_.rank; }
  const store::StoredAttempt& latest() const { return latest_; }

  // By step. Those after the latest attempt's were abandoned, and it has yet to get as far.
  std::span<const Segment> segments() const { return segments_; }

  // The segments that the latest attempt went on from.
  std::span<const Segment> past() const;

  // Its attempt lives as long as the timeline, and is the latest if none has the step.
  store::StepKey KeyOf(int64_t step) const;

  absl::StatusOr<std::vector<store::StoredStep>> Steps(store::Reader& reader,
                                                       store::Interval numbers = {}) const;
  absl::Status ForEachStep(store::Reader& reader, store::RecordFilter filter,
                           const store::Reader::StepVisitor& visit) const;

 private:
  explicit Timeline(store::StoredAttempt latest) : latest_(std::move(latest)) {}

  void AddBeneath(const store::StoredAttempt& earlier, store::Interval steps);

  store::StoredAttempt latest_;
  std::vector<Segment> segments_;
};

}  // namespace healthpill::diagnosis
