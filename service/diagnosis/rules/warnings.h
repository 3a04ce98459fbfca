// Signs of trouble in pills that are still finite, grouped for a report.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/timeline.h"
#include "service/store/reader.h"

namespace healthpill::diagnosis {

// A finding about a rank, and not about a tensor, has an empty `tensor`.
struct Warning : Finding {
  int64_t rank = 0;
  int64_t others = 0;  // How many more tensors or ranks have such a finding.
  std::string cause;   // The kind of an earlier warning in the report, if this one follows from it.
};

struct RankSteps {
  const store::StoredAttempt* attempt;
  std::span<const store::StoredStep> training;  // The training steps to report on: at least one.
  int64_t last_iteration = 0;                   // Of all its training steps.
  std::span<const Segment> past;                // Of earlier attempts.

  // An estimate, if the step is not among those.
  int64_t IterationOf(int64_t step) const;
};

// `ranks` are in ascending order, and have this one.
const RankSteps& RankOf(std::span<const RankSteps> ranks, int64_t rank);

struct Warnings {
  std::vector<Warning> list;
  // Those that last. Any other is in the list, as a spike of the loss.
  std::vector<Warning> divergences;
  // Ranks with steps from format 1 that were checked for spikes alone. See format1.h.
  int64_t ranks_without_trends = 0;
};

// After a non-finite value, which `has_failed` tells of, no divergence lasts.
absl::StatusOr<Warnings> FindWarnings(store::Reader& reader, std::span<const RankSteps> ranks,
                                      bool has_failed);

struct FindingSteps {
  std::set<int64_t> found;  // In which findings were made that are confirmed, or still last.
  std::set<int64_t> rises;  // In which the loss leapt or began to diverge. These need their run-up.
};

absl::StatusOr<FindingSteps> StepsWithFindings(store::Reader& reader,
                                               const store::StoredAttempt& attempt);

}  // namespace healthpill::diagnosis
