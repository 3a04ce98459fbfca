#include "service/diagnosis/rules/earlier_steps.h"

#include <algorithm>

#include "kernels/status_macros.h"
#include "service/diagnosis/timeline.h"

namespace healthpill::diagnosis {
namespace {

constexpr int64_t kFirstLosses = 4;
constexpr int64_t kLatestLosses = 128;
constexpr int64_t kWholeSteps = 4;
constexpr int64_t kWidestStride = int64_t{1} << 20;

}  // namespace

absl::StatusOr<rules::EarlierSteps> LoadEarlierSteps(store::Reader& reader,
                                                     store::AttemptSpan of_run,
                                                     const Attempt& resumed, int64_t step) {
  const auto of_rank = std::ranges::equal_range(of_run, resumed.rank, {}, &Attempt::rank);
  const store::AttemptSpan own(
      of_rank.begin(), std::ranges::upper_bound(of_rank, resumed.number, {}, &Attempt::number));
  if (own.empty() || step <= 0) return rules::EarlierSteps();
  const auto recall = [&](store::RecordFilter filter, std::vector<Entry>& entries) -> absl::Status {
    if (filter.steps.empty()) return absl::OkStatus();
    HP_ASSIGN_OR_RETURN(const auto timelines, Timeline::OfRanks(reader, own, filter.steps));
    return timelines[0].ForEachStep(
        reader, std::move(filter),
        [&](const Attempt&, const Step& stored, const std::vector<Record>& records) {
          const auto is_finite = [](const Record& each) {
            return !IsNamedLikeLoss(each) || !HasNonFinite(each.summary);
          };
          if (!stored.ended || !std::ranges::all_of(records, is_finite)) return;
          entries.insert(entries.end(), records.begin(), records.end());
          entries.emplace_back(stored);
        });
  };
  const int64_t stride =
      std::min(resumed.every, kWidestStride) * std::min(resumed.send_every, kWidestStride);
  const int64_t whole_from = std::max<int64_t>(0, step - kWholeSteps * stride);
  const int64_t latest_from = std::max<int64_t>(0, step - kLatestLosses * stride);
  static const NamePattern kLosses = *NamePattern::Parse("(?i)loss");
  const auto losses = [](int64_t first, int64_t end) {
    return store::RecordFilter{
        .tensor = kLosses, .role = Role::kActivation, .steps = {first, end - 1}};
  };
  rules::EarlierSteps earlier;
  HP_RETURN_IF_ERROR(
      recall(losses(0, std::min(kFirstLosses * stride, latest_from)), earlier.first));
  HP_RETURN_IF_ERROR(recall(losses(latest_from, whole_from), earlier.latest));
  HP_RETURN_IF_ERROR(recall({.steps = {whole_from, step - 1}}, earlier.latest));
  return earlier;
}

}  // namespace healthpill::diagnosis
