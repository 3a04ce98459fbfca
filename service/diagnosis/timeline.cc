#include "service/diagnosis/timeline.h"

#include <algorithm>
#include <iterator>

#include "kernels/status_macros.h"

namespace healthpill::diagnosis {

absl::StatusOr<std::vector<Timeline>> Timeline::OfRanks(store::Reader& reader,
                                                        store::AttemptSpan attempts,
                                                        store::Interval within) {
  HP_ASSIGN_OR_RETURN(const auto digests,
                      reader.Digests(attempts, within, store::Reader::kOnePart));
  std::vector<Timeline> timelines;
  for (size_t i = attempts.size(); i-- > 0;) {
    if (timelines.empty() || timelines.back().rank() != attempts[i].rank) {
      timelines.push_back(Timeline(attempts[i]));
    }
    if (!digests[i].empty()) timelines.back().AddBeneath(attempts[i], digests[i][0].numbers);
  }
  std::ranges::reverse(timelines);
  return timelines;
}

// Fills what the later attempts have left open of `steps`.
void Timeline::AddBeneath(const store::StoredAttempt& earlier, store::Interval steps) {
  auto later = std::ranges::lower_bound(segments_, steps.first, {},
                                        [](const Segment& each) { return each.steps.last; });
  for (; later != segments_.end() && later->steps.first <= steps.last; ++later) {
    if (steps.first < later->steps.first) {
      later = std::next(segments_.insert(later, {earlier, {steps.first, later->steps.first - 1}}));
    }
    if (later->steps.last >= steps.last) return;
    steps.first = later->steps.last + 1;
  }
  segments_.insert(later, {earlier, steps});
}

std::span<const Segment> Timeline::past() const {
  return {segments_.begin(), std::ranges::find(segments_, latest_.id, [](const Segment& each) {
            return each.attempt.id;
          })};
}

store::StepKey Timeline::KeyOf(int64_t step) const {
  const auto segment = std::ranges::lower_bound(
      segments_, step, {}, [](const Segment& each) { return each.steps.last; });
  const bool has_step = segment != segments_.end() && segment->steps.contains(step);
  return {has_step ? &segment->attempt : &latest_, step};
}

absl::StatusOr<std::vector<store::StoredStep>> Timeline::Steps(store::Reader& reader,
                                                               store::Interval numbers) const {
  std::vector<store::StoredStep> steps;
  for (const Segment& segment : segments_) {
    const store::Interval wanted = Intersection(segment.steps, numbers);
    if (wanted.empty()) continue;
    HP_ASSIGN_OR_RETURN(const auto of_segment, reader.Steps(segment.attempt, wanted));
    steps.insert(steps.end(), of_segment.begin(), of_segment.end());
  }
  return steps;
}

absl::Status Timeline::ForEachStep(store::Reader& reader, store::RecordFilter filter,
                                   const store::Reader::StepVisitor& visit) const {
  const store::Interval numbers = filter.numbers();
  filter.step.reset();
  for (const Segment& segment : segments_) {
    filter.steps = Intersection(segment.steps, numbers);
    if (filter.steps.empty()) continue;
    HP_RETURN_IF_ERROR(reader.ForEachStep({&segment.attempt, 1}, filter, visit));
  }
  return absl::OkStatus();
}

}  // namespace healthpill::diagnosis
