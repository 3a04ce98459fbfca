#include "service/diagnosis/rules/past.h"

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

Past::Entries Past::Before(const Attempt& attempt, int64_t step) {
  if (!store_ || store_->url || step <= 0) return {};
  return Load(attempt, step).value_or(Entries());
}

absl::StatusOr<store::AttemptSpan> Past::AttemptsOfRank(const Attempt& attempt) {
  if (!reader_) {
    HP_ASSIGN_OR_RETURN(reader_, store::OpenReader(*store_));
  }
  const auto [of_run, is_new] = attempts_.try_emplace(attempt.run);
  if (is_new) {
    HP_ASSIGN_OR_RETURN(of_run->second, reader_->AttemptsOf(attempt.run));
  }
  const auto of_rank = std::ranges::equal_range(of_run->second, attempt.rank, {}, &Attempt::rank);
  return store::AttemptSpan(
      of_rank.begin(), std::ranges::upper_bound(of_rank, attempt.number, {}, &Attempt::number));
}

absl::StatusOr<Past::Entries> Past::Load(const Attempt& attempt, int64_t step) {
  HP_ASSIGN_OR_RETURN(const store::AttemptSpan own, AttemptsOfRank(attempt));
  if (own.empty()) return Entries();
  const auto recall = [&](store::RecordFilter filter, std::vector<Entry>& entries) -> absl::Status {
    if (filter.steps.empty()) return absl::OkStatus();
    HP_ASSIGN_OR_RETURN(const auto timelines, Timeline::OfRanks(*reader_, own, filter.steps));
    return timelines[0].ForEachStep(
        *reader_, std::move(filter),
        [&](const Attempt&, const Step& past, const std::vector<Record>& records) {
          const auto is_finite = [](const Record& each) {
            return !IsNamedLikeLoss(each) || !HasNonFinite(each.summary);
          };
          if (!past.ended || !std::ranges::all_of(records, is_finite)) return;
          entries.insert(entries.end(), records.begin(), records.end());
          entries.emplace_back(past);
        });
  };
  const int64_t stride =
      std::min(attempt.every, kWidestStride) * std::min(attempt.send_every, kWidestStride);
  const int64_t whole_from = std::max<int64_t>(0, step - kWholeSteps * stride);
  const int64_t latest_from = std::max<int64_t>(0, step - kLatestLosses * stride);
  static const NamePattern kLosses = *NamePattern::Parse("(?i)loss");
  const auto losses = [](int64_t first, int64_t end) {
    return store::RecordFilter{
        .tensor = kLosses, .role = Role::kActivation, .steps = {first, end - 1}};
  };
  Entries past;
  HP_RETURN_IF_ERROR(recall(losses(0, std::min(kFirstLosses * stride, latest_from)), past.first));
  HP_RETURN_IF_ERROR(recall(losses(latest_from, whole_from), past.latest));
  HP_RETURN_IF_ERROR(recall({.steps = {whole_from, step - 1}}, past.latest));
  return past;
}

}  // namespace healthpill::diagnosis
