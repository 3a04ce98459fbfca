#include "service/diagnosis/compare/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "kernels/status_macros.h"
#include "service/diagnosis/compare/difference.h"
#include "service/diagnosis/job_steps.h"
#include "service/diagnosis/tensor.h"
#include "service/model/loss/window.h"
#include "service/model/summary.h"

namespace healthpill::diagnosis {
namespace {

constexpr int64_t kStepsOfADrift = 16;
constexpr size_t kRanksReadAtOnce = 64;
constexpr size_t kMostDrifts = 5;
constexpr double kLeastShareOfRole = 0.01;

using TensorKey = std::pair<std::string, Role>;
using Pair = std::array<const Record*, 2>;

// One run, and what it has.
struct Side {
  std::vector<Timeline> ranks;
  std::vector<int64_t> rank_numbers;
  std::vector<int64_t> steps;
  std::set<TensorKey> tensors;
  std::set<int64_t> shard_counts;  // Into which the tensors of its first step are cut.

  static absl::StatusOr<Side> Of(const ComparedRun& run) {
    Side side;
    HP_ASSIGN_OR_RETURN(side.ranks, Timeline::OfRanks(run.reader, run.attempts));
    HP_ASSIGN_OR_RETURN(side.steps, StepNumbers(run.reader, side.ranks));
    HP_ASSIGN_OR_RETURN(const store::Tensors* tensors, run.reader.TensorsOf(run.attempts[0].run));
    std::ranges::transform(side.ranks, std::back_inserter(side.rank_numbers), &Timeline::rank);
    for (const Record& tensor : *tensors | std::views::values)
      side.tensors.emplace(tensor.tensor, tensor.role);
    if (side.steps.empty()) return side;
    const store::StepKey first = side.ranks[0].KeyOf(side.steps[0]);
    HP_ASSIGN_OR_RETURN(const auto records, run.reader.Records(*first.attempt, first.step));
    for (const Record& record : records) {
      if (record.shard) side.shard_counts.insert(record.shard->count);
    }
    return side;
  }
};

// Runs that are cut alike are compared shard by shard, which tells the rank.
bool MustMergeShards(const std::array<Side, 2>& sides) {
  const auto& [a, b] = sides;
  return a.shard_counts != b.shard_counts ||
         (!a.shard_counts.empty() && a.ranks.size() != b.ranks.size());
}

// The ranks of each run that are read together. To merge shards takes all of them.
std::vector<std::array<std::span<const Timeline>, 2>> GroupRanks(const std::array<Side, 2>& sides) {
  const auto& [a, b] = sides;
  if (MustMergeShards(sides)) return {{a.ranks, b.ranks}};
  std::vector<std::array<std::span<const Timeline>, 2>> groups;
  for (std::span<const Timeline> rest = a.ranks; !rest.empty();) {
    const auto own = rest.first(std::min(kRanksReadAtOnce, rest.size()));
    const std::span<const Timeline> others(
        std::ranges::lower_bound(b.ranks, own.front().rank(), {}, &Timeline::rank),
        std::ranges::upper_bound(b.ranks, own.back().rank(), {}, &Timeline::rank));
    if (!others.empty()) groups.push_back({own, others});
    rest = rest.subspan(own.size());
  }
  return groups;
}

int64_t CountMissing(const auto& these, const auto& from) {
  return std::ranges::count_if(these, [&](const auto& each) {
    if constexpr (requires { from.contains(each); }) {
      return !from.contains(each);
    } else {
      return !std::ranges::binary_search(from, each);
    }
  });
}

// A name's nth sighting goes with its nth in the other run. They come in the first run's order.
std::vector<Pair> PairUp(const std::vector<Record>& a, const std::vector<Record>& b) {
  std::vector<Pair> pairs;
  size_t same = 0;
  for (; same < std::min(a.size(), b.size()) && a[same].role == b[same].role &&
         a[same].tensor == b[same].tensor;
       ++same) {
    pairs.push_back({&a[same], &b[same]});
  }
  absl::flat_hash_map<std::pair<std::string_view, Role>, std::vector<const Record*>> waiting;
  for (const Record& record : std::span(b).subspan(same) | std::views::reverse) {
    waiting[{record.tensor, record.role}].push_back(&record);
  }
  for (const Record& record : std::span(a).subspan(same)) {
    std::vector<const Record*>& others = waiting[{record.tensor, record.role}];
    if (others.empty()) continue;
    pairs.push_back({&record, others.back()});
    others.pop_back();
  }
  return pairs;
}

// A light step may have an inner tensor of only some of its passes, and does not say of which.
void DropUncertainPairs(const std::vector<Record>& a, const std::vector<Record>& b,
                        std::vector<Pair>& pairs) {
  absl::flat_hash_map<std::pair<std::string_view, Role>, int64_t> surplus;
  for (const Record& record : a) ++surplus[{record.tensor, record.role}];
  for (const Record& record : b) --surplus[{record.tensor, record.role}];
  std::erase_if(pairs,
                [&](const Pair& pair) { return surplus[{pair[0]->tensor, pair[0]->role}] != 0; });
}

// For each role, a small share of its tensors' median RMS.
std::array<double, kRoles> LeastScales(const std::vector<Record>& records) {
  std::array<std::vector<double>, kRoles> sizes;
  for (const Record& record : records) {
    const auto* pill = std::get_if<Pill>(&record.summary);
    if (pill == nullptr || pill->count < 2 || !IsFloating(record.dtype.value_or(DType::kBool)))
      continue;
    sizes.at(static_cast<size_t>(record.role)).push_back(Rms(*pill));
  }
  std::array<double, kRoles> scales{};
  for (size_t role = 0; role < kRoles; ++role)
    scales.at(role) = kLeastShareOfRole * Median(sizes.at(role));
  return scales;
}

class Comparer {
 public:
  Comparer(const std::array<Side, 2>& sides, Comparison& result)
      : sides_(sides), merges_shards_(MustMergeShards(sides)), result_(result) {}

  bool is_done() const { return steps_after_first_ > kStepsOfADrift; }

  // Takes some ranks of a step.
  void Add(JobStep a, JobStep b) {
    if (merges_shards_) {
      MergeShards(a);
      MergeShards(b);
    }
    for (const RankStep& first : a) {
      const auto second = std::ranges::lower_bound(
          b, first.attempt->rank, {}, [](const RankStep& each) { return each.attempt->rank; });
      if (second != b.end() && second->attempt->rank == first.attempt->rank)
        CompareRank(first, *second);
    }
  }

  void EndStep() {
    result_.steps += std::exchange(pills_before_step_, result_.pills) < result_.pills ? 1 : 0;
    steps_after_first_ += result_.first ? 1 : 0;
  }

  // The fastest-growing differences, one for each name. With only one step, the largest.
  std::vector<Drift> FastestDrifts() const {
    std::vector<Drift> drifts;
    for (const Drift& drift : drifts_ | std::views::values) {
      if (drift.last_size > result_.tolerance && RateOf(drift) > 0) drifts.push_back(drift);
    }
    std::ranges::stable_sort(drifts, std::greater(), RateOf);
    std::set<std::string> names;
    std::erase_if(drifts, [&](const Drift& each) {
      return names.size() == kMostDrifts || !names.insert(each.tensor.tensor).second;
    });
    return drifts;
  }

 private:
  static double RateOf(const Drift& drift) {
    const auto bounded = [](double size) { return std::min(size, 2.0); };
    return bounded(drift.last_size) -
           (drift.first_step == drift.last_step ? 0 : bounded(drift.first_size));
  }

  void CompareRank(const RankStep& a, const RankStep& b) {
    std::vector<Pair> pairs = PairUp(a.records, b.records);
    if (a.step.filtered || b.step.filtered) DropUncertainPairs(a.records, b.records, pairs);
    // A digest knows no tolerance, and like the norm it is of one rank's share.
    const bool are_cut_alike = !merges_shards_ && sides_[0].ranks.size() == sides_[1].ranks.size();
    std::erase_if(pairs, [&](const Pair& pair) {
      return IsDigest(*pair[0]) ? result_.tolerance > 0 || !are_cut_alike
                                : IsGradientNorm(*pair[0]) && !are_cut_alike;
    });
    result_.unmatched[0].pills += std::ssize(a.records) - std::ssize(pairs);
    result_.unmatched[1].pills += std::ssize(b.records) - std::ssize(pairs);
    const auto least_scales = LeastScales(a.records);
    const bool has_other_data = HasOtherData(pairs);
    for (const Pair& pair : pairs) {
      const Record& record = *pair[0];
      if (has_other_data && !IsSharedByRanks(record)) {
        ++result_.pills_of_other_data;
        continue;
      }
      const auto has_pill = [](const Record* each) {
        return std::holds_alternative<Pill>(each->summary);
      };
      ++(std::ranges::all_of(pair, has_pill) ? result_.pills : result_.records_without_pills);
      // TensorFlow's tensors come in pieces of any size.
      const bool was_summed_differently = record.device != pair[1]->device || merges_shards_ ||
                                          !a.attempt->filters_itself || !b.attempt->filters_itself;
      const bool is_scalar = record.shape && record.shape->empty();
      const double size =
          Difference(record, *pair[1],
                     {result_.tolerance > 0, was_summed_differently,
                      is_scalar ? 0 : least_scales.at(static_cast<size_t>(record.role))});
      if (size > result_.tolerance && IsEarliest(a, record)) {
        result_.first = {{{{*a.attempt, a.step, record}, {*b.attempt, b.step, *pair[1]}}}, size};
      }
      if (result_.first && !IsDigest(record)) NoteDrift(record, size);
    }
  }

  // Whether a rank of each run has another share of the batch.
  bool HasOtherData(const std::vector<Pair>& pairs) const {
    if (sides_[0].ranks.size() == sides_[1].ranks.size()) return false;
    const auto input =
        std::ranges::find(pairs, Role::kActivation, [](const Pair& each) { return each[0]->role; });
    return input != pairs.end() && Difference(*(*input)[0], *(*input)[1],
                                              {.was_summed_differently = true}) > result_.tolerance;
  }

  bool IsSharedByRanks(const Record& record) const {
    return record.role == Role::kGradient
               ? sides_[0].tensors.contains({record.tensor, Role::kWeight})
               : record.role != Role::kActivation && record.role != Role::kLocalGradient;
  }

  // One rank's fault reaches the others later in the step, with the gradients.
  bool IsEarliest(const RankStep& rank, const Record& record) const {
    if (!result_.first) return true;
    const auto& [attempt, step, first] = result_.first->sides[0];
    if (first.step != record.step || attempt.rank == rank.attempt->rank) return false;
    // The orders of a light step do not compare with another rank's.
    if ((step.filtered || rank.step.filtered) &&
        IsSharedByRanks(first) != IsSharedByRanks(record)) {
      return IsSharedByRanks(first);
    }
    return record.order < first.order;
  }

  void NoteDrift(const Record& record, double size) {
    const Drift fresh{
        {.tensor = record.tensor, .role = record.role}, record.step, size, record.step, size};
    Drift& drift = drifts_.try_emplace({record.tensor, record.role}, fresh).first->second;
    if (std::exchange(drift.last_step, record.step) != record.step) drift.last_size = 0;
    drift.last_size = std::max(drift.last_size, size);
    if (drift.first_step == record.step) drift.first_size = drift.last_size;
  }

  const std::array<Side, 2>& sides_;
  const bool merges_shards_;
  Comparison& result_;
  int64_t pills_before_step_ = 0;
  int64_t steps_after_first_ = 0;
  std::map<TensorKey, Drift> drifts_;
};

}  // namespace

absl::StatusOr<Comparison> Compare(const ComparedRun& a, const ComparedRun& b, double tolerance) {
  std::array<Side, 2> sides;
  HP_ASSIGN_OR_RETURN(sides[0], Side::Of(a));
  HP_ASSIGN_OR_RETURN(sides[1], Side::Of(b));
  Comparison result{{a.attempts[0].run, b.attempts[0].run}, tolerance};
  for (const size_t i : {0, 1}) {
    const Side& own = sides.at(i);
    const Side& other = sides.at(1 - i);
    result.unmatched.at(i) = {CountMissing(own.rank_numbers, other.rank_numbers),
                              CountMissing(own.steps, other.steps),
                              CountMissing(own.tensors, other.tensors)};
  }
  std::vector<int64_t> common;
  std::ranges::set_intersection(sides[0].steps, sides[1].steps, std::back_inserter(common));

  std::vector<std::array<JobSteps, 2>> groups;
  for (const auto& [of_a, of_b] : GroupRanks(sides)) {
    groups.push_back({JobSteps(a.reader, of_a, common), JobSteps(b.reader, of_b, common)});
  }
  Comparer comparer(sides, result);
  for (size_t i = 0; i < common.size() && !comparer.is_done(); ++i) {
    for (auto& [steps_of_a, steps_of_b] : groups) {
      HP_ASSIGN_OR_RETURN(JobStep first, steps_of_a.Next());
      HP_ASSIGN_OR_RETURN(JobStep second, steps_of_b.Next());
      comparer.Add(std::move(first), std::move(second));
    }
    comparer.EndStep();
  }
  if (result.pills == 0 && !result.first) {
    return absl::FailedPreconditionError(
        fmt::format("runs {:?} and {:?} have no {} in common", result.runs[0], result.runs[1],
                    common.empty() ? "step" : "tensor with a pill"));
  }
  if (!result.first) return result;
  result.drifts = comparer.FastestDrifts();
  // The second run is usually the one whose code has changed.
  const ComparedRecord& changed = result.first->sides[1];
  HP_ASSIGN_OR_RETURN(const Place place,
                      FindPlace(b.reader, changed.attempt, changed.record.tensor));
  result.first->source = place.source;
  return result;
}

}  // namespace healthpill::diagnosis
