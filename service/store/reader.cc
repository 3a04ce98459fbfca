#include "service/store/reader.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "kernels/status_macros.h"

namespace healthpill::store {
namespace {

constexpr int64_t kRecordsInAQuery = 1 << 15;
constexpr size_t kStepsInAQuery = 1 << 12;
constexpr int64_t kStepsListedAtOnce = 1 << 17;

template <class T>
absl::StatusOr<std::vector<T>> OnlyList(Reader::Lists<T> lists) {
  HP_RETURN_IF_ERROR(lists.status());
  return std::move(lists->front());
}

std::vector<AttemptSpan> SplitBy(AttemptSpan attempts, auto field) {
  std::vector<AttemptSpan> groups;
  while (!attempts.empty()) {
    const auto end = std::ranges::find_if(
        attempts, [&](const Attempt& attempt) { return attempt.*field != attempts[0].*field; });
    groups.emplace_back(attempts.begin(), end);
    attempts = {end, attempts.end()};
  }
  return groups;
}

}  // namespace

void Digest::Add(const StoredStep& first, int64_t count) {
  if (steps == 0) numbers.first = first.number;
  numbers.last = first.number + (count - 1);
  steps += count;
  records += count * first.records;
  if (first.bad_records > 0) {
    if (bad_records == 0) bad_numbers.first = first.number;
    bad_numbers.last = numbers.last;
    bad_records += count * first.bad_records;
    worst_share = std::max(
        worst_share, static_cast<double>(first.bad_records) / static_cast<double>(first.records));
  }
  skipped |= first.skipped.value_or(false);
}

std::vector<AttemptSpan> SplitByRun(AttemptSpan attempts) {
  return SplitBy(attempts, &Attempt::run);
}
std::vector<AttemptSpan> SplitByRank(AttemptSpan of_run) { return SplitBy(of_run, &Attempt::rank); }

absl::StatusOr<std::vector<StoredStep>> Reader::Steps(const StoredAttempt& attempt,
                                                      Interval numbers) {
  return OnlyList(StepsOfEach({&attempt, 1}, numbers));
}

absl::StatusOr<std::vector<AttemptSpan>> Reader::SplitBySteps(AttemptSpan attempts,
                                                              Interval numbers) {
  if (attempts.size() == 1 || numbers.first == numbers.last) return std::vector{attempts};
  HP_ASSIGN_OR_RETURN(const auto digests, Digests(attempts, numbers, kOnePart));
  std::vector<AttemptSpan> groups;
  size_t first = 0;
  int64_t steps = 0;
  for (size_t i = 0; i < attempts.size(); ++i) {
    steps += digests[i].empty() ? 0 : digests[i][0].steps;
    if (steps < kStepsListedAtOnce && i + 1 < attempts.size()) continue;
    groups.push_back(attempts.subspan(first, i + 1 - first));
    first = i + 1;
    steps = 0;
  }
  return groups;
}

absl::StatusOr<int64_t> Reader::CountRecords(AttemptSpan attempts, Interval steps) {
  HP_ASSIGN_OR_RETURN(const auto digests, Digests(attempts, steps, kOnePart));
  int64_t records = 0;
  for (const Digest& digest : digests | std::views::join) records += digest.records;
  return records;
}

absl::StatusOr<std::vector<Record>> Reader::Records(const StoredAttempt& attempt, int64_t step) {
  const StepKey key{&attempt, step};
  return OnlyList(RecordsOfEach({&key, 1}, std::nullopt, /*only_bad=*/false));
}

absl::StatusOr<std::vector<BadRecord>> Reader::BadRecords(const StoredAttempt& attempt,
                                                          int64_t step) {
  const StepKey key{&attempt, step};
  return OnlyList(BadRecordsOfEach({&key, 1}, std::nullopt));
}

absl::StatusOr<int64_t> Reader::CountRejects(AttemptSpan attempts) {
  HP_ASSIGN_OR_RETURN(const auto of_attempts, Rejects(attempts));
  int64_t rejects = 0;
  for (const RejectGroup& group : of_attempts | std::views::join) rejects += group.count;
  return rejects;
}

absl::Status Reader::ForEachStep(AttemptSpan attempts, const RecordFilter& filter,
                                 const StepVisitor& visit) {
  for (const AttemptSpan of_run : SplitByRun(attempts)) {
    HP_ASSIGN_OR_RETURN(const TensorIds tensors, MatchingTensors(of_run[0].run, filter));
    HP_ASSIGN_OR_RETURN(const std::vector<AttemptSpan> groups,
                        SplitBySteps(of_run, filter.numbers()));
    for (const AttemptSpan group : groups) {
      HP_RETURN_IF_ERROR(VisitSteps(group, filter, tensors, visit));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorIds> Reader::MatchingTensors(const std::string& run,
                                                  const RecordFilter& filter) {
  if (filter.tensor.matches_all() && !filter.role) return TensorIds();
  HP_ASSIGN_OR_RETURN(const Tensors* tensors, TensorsOf(run));
  std::vector<int64_t> ids;
  for (const auto& [id, tensor] : *tensors) {
    if (tensor.role == filter.role.value_or(tensor.role) && filter.tensor.Matches(tensor.tensor)) {
      ids.push_back(id);
    }
  }
  return TensorIds(std::move(ids));
}

absl::Status Reader::VisitSteps(AttemptSpan attempts, const RecordFilter& filter,
                                const TensorIds& tensors, const StepVisitor& visit) {
  HP_ASSIGN_OR_RETURN(const auto steps, StepsOfEach(attempts, filter.numbers()));
  std::vector<StepKey> keys;
  std::vector<const StoredStep*> asked;
  int64_t expected = 0;
  const auto ask = [&]() -> absl::Status {
    if (keys.empty()) return absl::OkStatus();
    HP_ASSIGN_OR_RETURN(const auto records, RecordsOfEach(keys, tensors, filter.only_bad));
    for (size_t i = 0; i < keys.size(); ++i) {
      if (!records[i].empty()) visit(*keys[i].attempt, *asked[i], records[i]);
    }
    keys.clear();
    asked.clear();
    expected = 0;
    return absl::OkStatus();
  };
  for (size_t i = 0; i < attempts.size(); ++i) {
    for (const StoredStep& step : steps[i]) {
      const int64_t most = filter.only_bad ? step.bad_records : step.records;
      if (most == 0) continue;
      keys.push_back({&attempts[i], step.number});
      asked.push_back(&step);
      expected += tensors ? std::min<int64_t>(most, std::ssize(*tensors)) : most;
      if (expected >= kRecordsInAQuery || keys.size() == kStepsInAQuery) HP_RETURN_IF_ERROR(ask());
    }
  }
  return ask();
}

}  // namespace healthpill::store
