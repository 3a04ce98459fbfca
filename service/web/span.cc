#include "service/web/span.h"

#include <algorithm>
#include <set>

#include "kernels/status_macros.h"
#include "service/diagnosis/warnings.h"

namespace healthpill::web {

absl::StatusOr<std::vector<store::StoredStep>> StepsIn(store::Reader& reader,
                                                       const diagnosis::Timeline& timeline,
                                                       store::Interval numbers) {
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredStep> steps, timeline.Steps(reader, numbers));
  std::erase_if(steps, [](const store::StoredStep& step) { return step.records == 0; });
  return steps;
}

std::vector<StepSpan> ShareOut(StepSpan steps, size_t most) {
  const size_t count = std::min(most, steps.size());
  std::vector<StepSpan> shares;
  for (size_t i = 0; i < count; ++i) {
    const size_t first = i * steps.size() / count;
    shares.push_back(steps.subspan(first, ((i + 1) * steps.size() / count) - first));
  }
  return shares;
}

absl::StatusOr<std::vector<Sample>> ChooseSamples(store::Reader& reader,
                                                  const diagnosis::Timeline& timeline,
                                                  std::span<const StepSpan> shares, size_t most) {
  std::set<int64_t> found;
  for (const diagnosis::Segment& segment : timeline.segments()) {
    HP_ASSIGN_OR_RETURN(diagnosis::FindingSteps steps,
                        diagnosis::StepsWithFindings(reader, segment.attempt));
    steps.found.merge(steps.rises);
    std::ranges::copy_if(steps.found, std::inserter(found, found.end()),
                         [&](int64_t step) { return segment.steps.contains(step); });
  }
  std::vector<Sample> samples;
  const size_t stride = 1 + (shares.size() / (most + 1));
  for (size_t i = 0; i < shares.size(); i += stride) {
    const size_t count = std::min(stride, shares.size() - i);
    const StepSpan steps(shares[i].data(),
                         shares[i + count - 1].data() + shares[i + count - 1].size());
    const auto fullest = std::ranges::max_element(steps, {}, &store::StoredStep::records);
    samples.push_back({timeline.KeyOf(fullest->number), i, count});
  }
  for (size_t i = 0; i < shares.size() && samples.size() < 2 * (most + 1); ++i) {
    const auto step = found.lower_bound(shares[i].front().number);
    if (step == found.end() || *step > shares[i].back().number ||
        *step == samples[i / stride].key.step)
      continue;
    samples.push_back({timeline.KeyOf(*step), i, 1});
  }
  std::ranges::sort(samples, {}, [](const Sample& sample) { return sample.key.step; });
  return samples;
}

std::vector<store::StepKey> KeysOf(std::span<const Sample> samples) {
  std::vector<store::StepKey> keys;
  std::ranges::transform(samples, std::back_inserter(keys), &Sample::key);
  return keys;
}

}  // namespace healthpill::web
