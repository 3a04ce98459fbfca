#include "service/diagnosis/rank_steps.h"

#include <algorithm>
#include <ranges>

#include "kernels/status_macros.h"

namespace healthpill::diagnosis {

int64_t RankSteps::IterationOf(int64_t step) const {
  if (!past.empty() && step < training[0].number) return step;
  const auto found = std::ranges::lower_bound(training, step, {}, &Step::number);
  return (found != training.end() ? *found : training.back()).iteration;
}

int64_t RankSteps::StepOf(int64_t iteration) const {
  if (!past.empty() && iteration < training[0].iteration) return iteration;
  const auto found = std::ranges::lower_bound(training, iteration, {}, &Step::iteration);
  return (found != training.end() ? *found : training.back()).number;
}

absl::StatusOr<std::vector<store::StepKey>> RankSteps::StepsUpTo(store::Reader& reader,
                                                                 int64_t step, size_t count) const {
  std::vector<store::StepKey> keys;
  const auto add = [&](const store::StoredAttempt& owner,
                       std::span<const store::StoredStep> steps) {
    for (const store::StoredStep& each : steps | std::views::reverse) {
      if (keys.size() == count) return;
      if (each.number <= step && each.records > 0) keys.push_back({&owner, each.number});
    }
  };
  add(*attempt, training);
  for (const Segment& segment : past | std::views::reverse) {
    const store::Interval numbers = Intersection(segment.steps, {.last = step});
    if (keys.size() == count || numbers.empty()) continue;
    HP_ASSIGN_OR_RETURN(const auto steps, reader.Steps(segment.attempt, numbers));
    add(segment.attempt, steps);
  }
  std::ranges::reverse(keys);
  return keys;
}

const RankSteps& RankOf(std::span<const RankSteps> ranks, int64_t rank) {
  return *std::ranges::lower_bound(ranks, rank, {},
                                   [](const RankSteps& each) { return each.attempt->rank; });
}

std::optional<int64_t> RestartOfRules(std::span<const Fact> facts, const Finding& finding) {
  const auto restart = std::ranges::find_if(facts, [&](const Fact& fact) {
    return fact.kind == Fact::kCheckedFrom && fact.step > finding.found_step;
  });
  return restart != facts.end() ? std::optional(restart->step) : std::nullopt;
}

}  // namespace healthpill::diagnosis
