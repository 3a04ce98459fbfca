#include "service/diagnosis/trace/ranks.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "kernels/status_macros.h"
#include "service/diagnosis/trace/signature.h"

namespace healthpill::diagnosis {
namespace {

// Up to this many are each read, since that costs little and shows every rank's own pills.
constexpr size_t kRanksAlwaysExamined = 16;

absl::Status Examine(store::Reader& reader, const store::StoredAttempt& attempt,
                     std::optional<int64_t> step, std::deque<Rank>& ranks) {
  Rank& rank = ranks.emplace_back(Rank{.attempt = &attempt, .detector = {reader, attempt}});
  HP_RETURN_IF_ERROR(rank.detector.Advance(Detector::Extent::kAllSteps));
  const std::optional<Failure>& first = rank.detector.failure();
  if (step && !(first && first->snapshot.step().number == step)) {
    HP_ASSIGN_OR_RETURN(rank.judged, rank.detector.ExplainStep(*step));
    if (rank.judged) rank.failure = &*rank.judged;
  } else if (first) {
    rank.failure = &*first;
  }
  return absl::OkStatus();
}

// A rank before it is examined, with its groups of steps. The last step is in the last group.
struct Candidate {
  Candidate(const store::StoredAttempt& attempt, std::vector<store::StepGroup> its_groups)
      : peer{&attempt}, groups(std::move(its_groups)) {
    if (groups.empty()) return;
    std::ranges::sort(groups, {}, &store::StepGroup::last_number);
    for (const store::StepGroup& group : groups) steps += group.count;
    peer.last_step = groups.back().step;
    peer.last_step->number = groups.back().last_number;
    peer.last_step->iteration = groups.back().last_iteration;
  }

  // Whole steps differ in their numbers of records only by chance.
  auto progress() const {
    const store::StoredStep last = peer.last_step.value_or(store::StoredStep());
    return std::tuple(peer.last_step.has_value(), last.iteration,
                      last.skipped ? INT64_MAX : last.records);
  }

  bool IsPrefixOf(const Detector& detector) const {
    if (!peer.last_step) return detector.steps().empty();
    const size_t index = detector.IndexOf(peer.last_step->number);
    return index < detector.steps().size() && static_cast<int64_t>(index) + 1 == steps &&
           detector.steps()[index].number == peer.last_step->number;
  }

  Peer peer;
  std::vector<store::StepGroup> groups;
  int64_t steps = 0;
};

// A job that is killed leaves each rank's last step cut at another tensor. If such a step began
// with the same bad tensors as an examined rank's, it is taken for that one; or for a healthy one,
// if it got no further than the usual ones.
class CutSteps {
 public:
  absl::Status Complete(store::StoredStep& cut, std::deque<Rank>& examined) {
    for (Rank& rank : examined | std::views::take(kRanksAlwaysExamined)) {
      const size_t index = rank.detector.IndexOf(cut.number);
      if (index == rank.detector.steps().size()) continue;
      const store::StoredStep& whole = rank.detector.steps()[index];
      if (whole.number != cut.number || whole.bad_records < cut.bad_records) continue;
      HP_ASSIGN_OR_RETURN(const Prefixes* prefixes, PrefixesOf(rank.detector, index));
      const auto prefix = prefixes->find(cut.pattern);
      if (prefix == prefixes->end()) continue;
      if (prefix->second) {
        const int64_t iteration = std::exchange(cut, whole).iteration;
        cut.iteration = iteration;  // The detector counts them in another way.
      } else {
        cut.bad_records = 0;
      }
      break;
    }
    return absl::OkStatus();
  }

 private:
  // The patterns on the way to a step's own, and whether each has a tensor that is newly bad.
  using Prefixes = std::map<int64_t, bool>;

  absl::StatusOr<const Prefixes*> PrefixesOf(Detector& detector, size_t index) {
    const auto [prefixes, is_new] = by_pattern_.try_emplace(detector.steps()[index].pattern);
    if (!is_new) return &prefixes->second;
    HP_ASSIGN_OR_RETURN(const Snapshot step, detector.Load(index));
    StepCounts counts;
    for (const Record& record : step.records()) {
      counts.Add(record);
      prefixes->second[counts.pattern] =
          !step.newly_bad().empty() && step.newly_bad()[0]->order <= record.order;
    }
    return &prefixes->second;
  }

  std::map<int64_t, Prefixes> by_pattern_;
};

absl::StatusOr<std::vector<Candidate>> FurthestFirst(store::Reader& reader,
                                                     store::AttemptSpan attempts) {
  HP_ASSIGN_OR_RETURN(auto groups, reader.GroupSteps(attempts));
  std::vector<Candidate> candidates;
  candidates.reserve(attempts.size());
  for (size_t i = 0; i < attempts.size(); ++i)
    candidates.emplace_back(attempts[i], std::move(groups[i]));
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::progress);
  return candidates;
}

}  // namespace

absl::StatusOr<std::deque<Rank>> ExamineRanks(store::Reader& reader, store::AttemptSpan attempts,
                                              std::optional<int64_t> step) {
  std::deque<Rank> ranks;
  if (attempts.size() <= kRanksAlwaysExamined) {
    for (const store::StoredAttempt& attempt : attempts) {
      HP_RETURN_IF_ERROR(Examine(reader, attempt, step, ranks));
    }
    return ranks;
  }

  HP_ASSIGN_OR_RETURN(std::vector<Candidate> candidates, FurthestFirst(reader, attempts));
  HP_RETURN_IF_ERROR(Examine(reader, *candidates[0].peer.attempt, step, ranks));
  const auto ignored = IgnoredDifferences::Of(ranks[0].detector, step);
  std::multimap<uint64_t, Rank*> examined = {
      {RankSignature(candidates[0].groups, ignored), &ranks.front()}};
  CutSteps cut_steps;
  for (Candidate& candidate : std::span(candidates).subspan(1)) {
    if (store::StepGroup* last = candidate.groups.empty() ? nullptr : &candidate.groups.back();
        last != nullptr && last->count == 1 && !last->step.skipped && !ignored.Cover(last->step)) {
      HP_RETURN_IF_ERROR(cut_steps.Complete(last->step, ranks));
    }
    const uint64_t signature = RankSignature(candidate.groups, ignored);
    const auto [first, end] = examined.equal_range(signature);
    const auto equivalent = std::find_if(
        first, end, [&](const auto& each) { return candidate.IsPrefixOf(each.second->detector); });
    if (equivalent != end) {
      equivalent->second->peers.push_back(candidate.peer);
    } else {
      HP_RETURN_IF_ERROR(Examine(reader, *candidate.peer.attempt, step, ranks));
      examined.emplace(signature, &ranks.back());
    }
  }
  for (Rank& rank : ranks) {
    std::ranges::sort(rank.peers, {}, [](const Peer& peer) { return peer.attempt->rank; });
  }
  return ranks;
}

}  // namespace healthpill::diagnosis
