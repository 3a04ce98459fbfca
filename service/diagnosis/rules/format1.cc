#include "service/diagnosis/rules/format1.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "kernels/status_macros.h"
#include "service/diagnosis/rules/checker.h"
#include "service/rules/spike.h"
#include "service/rules/tensor_filter.h"

namespace healthpill::diagnosis {
namespace {

constexpr size_t kSampleSteps = 8;
constexpr int64_t kRecordBudget = 300'000;

// Runs the rules on the first step, and on the last few that are `stride` apart. Returns how many
// records that took.
absl::StatusOr<int64_t> Replay(store::Reader& reader, const RankSteps& rank, size_t stride,
                               rules::TensorFilter& filter, std::vector<Finding>& findings) {
  std::map<int64_t, Step> sample = {{rank.training[0].number, rank.training[0]}};
  for (size_t back = 0; back < std::min(rank.training.size(), kSampleSteps * stride);
       back += stride) {
    const Step& step = rank.training[rank.training.size() - 1 - back];
    sample[step.number] = step;
  }
  std::vector<store::StepKey> keys;
  for (const auto& [number, step] : sample) keys.push_back({rank.attempt, number});
  HP_ASSIGN_OR_RETURN(auto records, reader.RecordsOfEach(keys, std::nullopt, /*only_bad=*/false));
  const auto attempt = std::make_shared<Attempt>();
  std::vector<Item> items;
  for (size_t i = 0; i < keys.size(); ++i) {
    for (Record& record : records[i]) {
      filter.Learn(record);
      items.push_back({attempt, std::move(record)});
    }
    sample[keys[i].step].ended = true;
    items.push_back({attempt, sample[keys[i].step]});
  }
  CheckRules()(items);

  // A sample's gaps can look like jumps, so only what lasts to its end counts.
  std::map<std::tuple<std::string, std::string, Role>, Finding> latest;
  for (const Item& item : items) {
    if (const auto* found = std::get_if<Finding>(&item.entry))
      latest[{found->kind, found->tensor, found->role}] = *found;
  }
  for (auto& [key, finding] : latest) {
    finding.is_confirmed = false;
    if (!finding.last_step) findings.push_back(std::move(finding));
  }
  return std::ssize(items);
}

}  // namespace

absl::StatusOr<int64_t> AddFormat1Findings(store::Reader& reader, std::span<const RankSteps> ranks,
                                           std::span<const std::vector<Fact>> facts,
                                           std::span<std::vector<Finding>> findings) {
  std::vector<store::StoredAttempt> attempts;
  for (const RankSteps& rank : ranks) attempts.push_back(*rank.attempt);
  HP_ASSIGN_OR_RETURN(const auto spikes, reader.Format1Spikes(attempts));
  int64_t budget = kRecordBudget;
  int64_t left_out = 0;
  rules::TensorFilter filter;  // The ranks that are left out go by the weights of the others.
  for (size_t i = 0; i < ranks.size(); ++i) {
    RankSteps unchecked = ranks[i];
    if (const auto start = std::ranges::find(facts[i], Fact::kCheckedFrom, &Fact::kind);
        start != facts[i].end()) {
      unchecked.training = {
          unchecked.training.begin(),
          std::ranges::lower_bound(unchecked.training, start->step, {}, &Step::number)};
    }
    if (unchecked.training.empty()) continue;
    left_out += budget <= 0 ? 1 : 0;
    const size_t spacing = std::max<size_t>(1, unchecked.training.size() / (2 * kSampleSteps));
    for (const size_t stride : budget > 0 ? std::set<size_t>{1, spacing} : std::set<size_t>()) {
      HP_ASSIGN_OR_RETURN(const int64_t records,
                          Replay(reader, unchecked, stride, filter, findings[i]));
      budget -= records;
    }
    for (const auto& [record, earlier_peak] : spikes[i]) {
      const auto* pill = std::get_if<Pill>(&record.summary);
      if (!filter.Admits(record) || !IsSpike(*pill, *record.dtype, IsGradient(record.role)))
        continue;
      findings[i].push_back({std::string(rules::Spike::kKind), record.tensor, record.role,
                             record.step, record.order, record.step, record.step,
                             /*is_confirmed=*/true, rules::Spike::Describe(*pill, earlier_peak)});
    }
  }
  return left_out;
}

}  // namespace healthpill::diagnosis
