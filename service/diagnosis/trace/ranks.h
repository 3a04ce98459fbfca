// Takes each rank of a job through a Detector. In a large job most ranks are equivalent: the same
// tensors are bad in the same steps. The one that got furthest is then examined for all.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/trace/detector.h"

namespace healthpill::diagnosis {

// A rank that another stands for. Its steps are the first of that one's.
struct Peer {
  const store::StoredAttempt* attempt;
  std::optional<store::StoredStep> last_step;
};

struct Rank {
  const store::StoredAttempt* attempt;
  Detector detector;
  std::optional<Failure> judged;  // The failure in the step that was asked for.
  const Failure* failure = nullptr;
  std::vector<Peer> peers;  // In ascending order.
};

// The ranks point into `attempts`. With a `step`, a failure is one of that step.
absl::StatusOr<std::deque<Rank>> ExamineRanks(store::Reader& reader, store::AttemptSpan attempts,
                                              std::optional<int64_t> step);

}  // namespace healthpill::diagnosis
