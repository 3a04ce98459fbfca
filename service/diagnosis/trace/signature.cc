#include "service/diagnosis/trace/signature.h"

#include <algorithm>

#include "absl/hash/hash.h"

namespace healthpill::diagnosis {
namespace {

// The iteration from which a loss scale collapsed, perhaps over another rank's gradients.
int64_t StartOfLongSkip(const std::vector<store::StoredStep>& steps) {
  const auto start =
      std::search_n(steps.begin(), steps.end(), kMostSkippedInARow + 1, true,
                    [](const Step& step, bool skipped) { return step.skipped == skipped; });
  return start != steps.end() ? start->iteration : std::numeric_limits<int64_t>::max();
}

}  // namespace

IgnoredDifferences IgnoredDifferences::Of(const Detector& detector, std::optional<int64_t> step) {
  // The next step may be what shows that the damage lasts.
  const auto iteration_after = [&](int64_t number) {
    const auto next = std::ranges::upper_bound(detector.steps(), number, {}, &Step::number);
    return next != detector.steps().end() ? next->iteration : std::numeric_limits<int64_t>::max();
  };
  if (step) return {.all_after = iteration_after(*step)};
  IgnoredDifferences ignored{detector.harmless_patterns(), StartOfLongSkip(detector.steps())};
  if (const std::optional<Failure>& failure = detector.failure()) {
    const Step& failed = failure->snapshot.step();
    ignored.skips_before = std::min(ignored.skips_before, failed.iteration);
    const bool is_harm_in_step = failure->reached && failure->reached->step == failed.number;
    ignored.all_after = is_harm_in_step ? failed.iteration : iteration_after(failed.number);
  }
  return ignored;
}

bool IgnoredDifferences::Cover(const store::StoredStep& step) const {
  return step.bad_records == 0 || step.iteration > all_after ||
         harmless_patterns.contains(step.pattern);
}

// Groups that differ only in what is ignored add up as if they were one.
uint64_t RankSignature(std::span<const store::StepGroup> groups,
                       const IgnoredDifferences& ignored) {
  uint64_t signature = 0;
  std::set<std::optional<int64_t>> graphs;
  for (const store::StepGroup& group : groups) {
    const store::StoredStep& step = group.step;
    const bool is_skipped = step.skipped.value_or(false) && step.iteration <= ignored.all_after;
    if (step.graph && graphs.insert(step.graph).second) signature += absl::HashOf(step.graph);
    if (ignored.Cover(step) && !is_skipped) continue;
    int64_t pattern = ignored.Cover(step) ? 0 : step.pattern;
    if (is_skipped && group.last_iteration < ignored.skips_before) {
      pattern &= StepCounts::kBitsWithoutGradients;
    }
    // In a step with an outcome, the records only tell which experts or branches ran, and whether
    // the step was light.
    const auto extent =
        step.skipped ? std::pair<int64_t, bool>() : std::pair(step.records, step.filtered);
    signature +=
        group.checksum * (absl::HashOf(step.graph, step.ended, step.skipped, extent, pattern) | 1);
  }
  return signature;
}

}  // namespace healthpill::diagnosis
