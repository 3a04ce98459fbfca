#include "service/ingest/files/step_list.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "service/model/fingerprint.h"

namespace healthpill::files {
namespace {

auto WithoutNumber(const store::StoredStep& step) {
  return std::tuple(step.ended, step.skipped, step.filtered, step.is_summary, step.records,
                    step.bad_records, step.pattern);
}

store::StoredStep Numbered(store::StoredStep step, int64_t number) {
  step.number = step.iteration = number;
  return step;
}

}  // namespace

void StepList::Add(const store::StoredStep& first, int64_t last, uint32_t section) {
  if (ranges_.empty() || ranges_.rbegin()->first < first.number) {
    Append({first, last, {section}});
    return;
  }
  for (int64_t i = 0; i <= last - first.number; ++i) {
    AddOne(Numbered(first, first.number + i), section);
  }
}

void StepList::Append(Range range) {
  if (!ranges_.empty()) {
    const Range& before = ranges_.rbegin()->second;
    if (before.last + 1 == range.step.number && before.sections == range.sections &&
        WithoutNumber(before.step) == WithoutNumber(range.step)) {
      range.step = before.step;
      ranges_.erase(std::prev(ranges_.end()));
    }
  }
  ranges_.emplace_hint(ranges_.end(), range.last, std::move(range));
}

void StepList::AddOne(const store::StoredStep& step, uint32_t section) {
  CutBefore(step.number);
  if (step.number < INT64_MAX) CutBefore(step.number + 1);
  Range& range = ranges_[step.number];
  if (step.is_summary && !range.sections.empty() && !range.step.is_summary) return;
  if (range.step.is_summary) range = {};
  range.last = step.number;
  static_cast<Step&>(range.step) = static_cast<const Step&>(step);
  range.step.Add(static_cast<const StepCounts&>(step));
  if (range.sections.empty() || range.sections.back() != section) range.sections.push_back(section);
}

// Afterwards no range has both this step and the one before it.
void StepList::CutBefore(int64_t number) {
  const auto found = ranges_.lower_bound(number);
  if (found == ranges_.end() || found->second.step.number >= number) return;
  Range earlier = found->second;
  earlier.last = number - 1;
  found->second.step = Numbered(found->second.step, number);
  ranges_.emplace_hint(found, earlier.last, std::move(earlier));
}

const StepList::Range* StepList::Find(int64_t number) const {
  const auto found = ranges_.lower_bound(number);
  return found != ranges_.end() && found->second.step.number <= number ? &found->second : nullptr;
}

// Visits the parts of the ranges that lie within `numbers`.
void StepList::ForEach(store::Interval numbers,
                       const std::function<void(const Range&)>& visit) const {
  if (numbers.empty()) return;
  for (auto each = ranges_.lower_bound(numbers.first);
       each != ranges_.end() && each->second.step.number <= numbers.last; ++each) {
    const Range& range = each->second;
    visit({Numbered(range.step, std::max(range.step.number, numbers.first)),
           std::min(range.last, numbers.last)});
  }
}

std::vector<store::StoredStep> StepList::Steps(store::Interval numbers) const {
  size_t count = 0;
  ForEach(numbers, [&](const Range& range) { count += range.count(); });
  std::vector<store::StoredStep> steps;
  steps.reserve(count);
  ForEach(numbers, [&](const Range& range) {
    for (int64_t i = 0; i < range.count(); ++i) {
      steps.push_back(Numbered(range.step, range.step.number + i));
    }
  });
  return steps;
}

std::vector<store::StepGroup> StepList::Groups() const {
  std::vector<store::StepGroup> groups;
  std::map<decltype(WithoutNumber({})), size_t> indices;
  ForEach({}, [&](const Range& range) {
    const auto [index, is_new] = indices.try_emplace(WithoutNumber(range.step), groups.size());
    if (is_new) groups.push_back({range.step});
    store::StepGroup& group = groups[index->second];
    group.count += range.count();
    group.last_number = group.last_iteration = range.last;
    // Each step's hash is the difference of two fingerprints, so a range's sum telescopes.
    group.checksum +=
        Fingerprint(static_cast<uint64_t>(range.last) + 1) - Fingerprint(range.step.number);
  });
  return groups;
}

std::vector<store::Digest> StepList::Digests(store::Interval numbers, uint64_t part_width) const {
  std::vector<store::Digest> digests;
  ForEach(numbers, [&](const Range& range) {
    for (int64_t done = 0; done < range.count();) {
      const int64_t number = range.step.number + done;
      const uint64_t place = static_cast<uint64_t>(number) - numbers.first;
      const auto count = static_cast<int64_t>(
          std::min<uint64_t>(range.count() - done, part_width - place % part_width));
      const uint64_t part = place / part_width;
      if (digests.empty() || digests.back().part != part) digests.push_back({.part = part});
      digests.back().Add(Numbered(range.step, number), count);
      done += count;
    }
  });
  return digests;
}

}  // namespace healthpill::files
