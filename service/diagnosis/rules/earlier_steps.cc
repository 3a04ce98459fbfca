#include "service/diagnosis/rules/earlier_steps.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "kernels/status_macros.h"
#include "service/diagnosis/timeline.h"

namespace healthpill::diagnosis {
namespace {

constexpr int64_t kFirstLosses = 4;
constexpr int64_t kLatestLosses = 128;
constexpr int64_t kWholeSteps = 4;
constexpr int64_t kMostWholeRecords = 1 << 16;
constexpr int64_t kWidestStride = int64_t{1} << 20;

// The last few that are no summaries. It looks further back only if the latest steps have none.
absl::StatusOr<std::vector<int64_t>> LastWholeSteps(store::Reader& reader, const Timeline& timeline,
                                                    store::Interval latest) {
  std::vector<int64_t> numbers;
  for (const store::Interval searched : {latest, {.last = latest.first - 1}}) {
    HP_ASSIGN_OR_RETURN(const auto steps, timeline.Steps(reader, searched));
    int64_t records = 0;
    for (const store::StoredStep& step : steps | std::views::reverse) {
      if (step.is_summary || step.records == 0) continue;
      records += step.records;
      if (numbers.size() == kWholeSteps || records > kMostWholeRecords) return numbers;
      numbers.push_back(step.number);
    }
    if (!numbers.empty()) break;
  }
  return numbers;
}

}  // namespace

absl::StatusOr<rules::EarlierSteps> LoadEarlierSteps(store::Reader& reader,
                                                     store::AttemptSpan of_run,
                                                     const Attempt& resumed, int64_t step) {
  const auto of_rank = std::ranges::equal_range(of_run, resumed.rank, {}, &Attempt::rank);
  const store::AttemptSpan own(
      of_rank.begin(), std::ranges::upper_bound(of_rank, resumed.number, {}, &Attempt::number));
  rules::EarlierSteps earlier;
  if (own.empty() || step <= 0) return earlier;
  HP_ASSIGN_OR_RETURN(const auto timelines, Timeline::OfRanks(reader, own, {.last = step - 1}));
  const Timeline& timeline = timelines[0];

  std::map<int64_t, std::vector<Entry>> steps;
  const auto keep = [&](const Attempt&, const Step& stored, const std::vector<Record>& records) {
    const auto is_finite = [](const Record& each) {
      return !IsNamedLikeLoss(each) || !HasNonFinite(each.summary);
    };
    if (!stored.ended || !std::ranges::all_of(records, is_finite)) return;
    std::vector<Entry>& entries = steps[stored.number];
    entries.assign(records.begin(), records.end());
    entries.emplace_back(stored);
  };
  const int64_t stride =
      std::min(resumed.every, kWidestStride) * std::min(resumed.send_every, kWidestStride);
  const store::Interval latest{std::max<int64_t>(0, step - kLatestLosses * stride), step - 1};
  const store::Interval first{0, std::min(kFirstLosses * stride, latest.first) - 1};
  static const NamePattern kLosses = *NamePattern::Parse("(?i)loss");
  for (const store::Interval numbers : {first, latest}) {
    HP_RETURN_IF_ERROR(timeline.ForEachStep(
        reader, {.tensor = kLosses, .role = Role::kActivation, .steps = numbers}, keep));
  }
  HP_ASSIGN_OR_RETURN(const std::vector<int64_t> whole, LastWholeSteps(reader, timeline, latest));
  for (const int64_t number : whole) {
    HP_RETURN_IF_ERROR(timeline.ForEachStep(reader, {.step = number}, keep));
  }
  for (auto& [number, entries] : steps) {
    std::ranges::move(entries,
                      std::back_inserter(number < latest.first ? earlier.first : earlier.latest));
  }
  return earlier;
}

}  // namespace healthpill::diagnosis
