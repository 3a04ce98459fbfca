// Tells which ranks of a large job are equivalent, from their groups of steps alone.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <span>

#include "service/diagnosis/trace/detector.h"

namespace healthpill::diagnosis {

// Differences to ignore when grouping equivalent ranks. They depend on a rank's data, and cannot
// change who is to blame: which steps have masks, which gradients overflow under a loss scaler, and
// what turns bad after the failure.
struct IgnoredDifferences {
  std::set<int64_t> harmless_patterns;
  int64_t skips_before = std::numeric_limits<int64_t>::min();  // Both are iterations.
  int64_t all_after = std::numeric_limits<int64_t>::max();

  // By what one rank has shown. With a `step`, only that one is judged.
  static IgnoredDifferences Of(const Detector& detector, std::optional<int64_t> step);

  // Whether the step has nothing that could tell ranks apart.
  bool Cover(const store::StoredStep& step) const;
};

// Equal for ranks in which the same tensors are bad in the same steps, wherever each has stopped.
uint64_t RankSignature(std::span<const store::StepGroup> groups, const IgnoredDifferences& ignored);

}  // namespace healthpill::diagnosis
