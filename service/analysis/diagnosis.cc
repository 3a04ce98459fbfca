#include "service/analysis/diagnosis.h"

#include <algorithm>
#include <deque>
#include <set>
#include <tuple>
#include <utility>

#include "kernels/status_macros.h"
#include "service/analysis/detector.h"
#include "service/analysis/window.h"

namespace healthpill::analysis {
namespace {

constexpr size_t kRunUpSteps = 16;
constexpr size_t kSpreadSteps = 4;
constexpr size_t kMostOtherOrigins = 4;
constexpr size_t kMostFailedAttempts = 5;

// One rank's latest attempt, and its failure.
struct Rank {
  Detector detector;
  std::optional<Failure> judged;  // Of the step that was asked for.
  const Failure* failure = nullptr;
};

struct Suspect {
  const Rank* rank;
  const Record* record;

  const Snapshot& snapshot() const { return rank->failure->snapshot; }

  bool is_passed_on() const {
    const Node* node = snapshot().NodeOf(*record);
    return node != nullptr && IsCollective(*node);
  }

  // Damage runs from the forward pass through a rank's own gradients and the averaged ones into
  // state.
  int phase() const {
    switch (record->role) {
      case Role::kLocalGradient:
        return 1;
      case Role::kGradient:
        return 2;
      case Role::kOptimizer:
      case Role::kWeight:
        return 3;
      default:
        return 0;
    }
  }

  // Clocks differ between ranks, so they play no part.
  auto precedence() const {
    return std::tuple(snapshot().step().iteration, is_passed_on(), phase(), record->order,
                      rank->detector.attempt().rank);
  }
};

// Whether the damage began there too, and was not brought by `first`.
bool IsIndependent(const Suspect& suspect, const Suspect& first) {
  if (suspect.snapshot().step().iteration != first.snapshot().step().iteration ||
      suspect.is_passed_on()) {
    return false;
  }
  const bool has_edges = suspect.snapshot().flow() != nullptr;
  return has_edges ||
         (suspect.phase() == first.phase() && suspect.record->tensor == first.record->tensor);
}

// A rank's first origin, and then its others.
std::vector<Suspect> Suspects(const std::deque<Rank>& ranks) {
  std::vector<Suspect> suspects;
  for (const Rank& rank : ranks) {
    if (rank.failure != nullptr) suspects.push_back({&rank, rank.failure->origins[0]});
  }
  std::ranges::sort(suspects, {}, &Suspect::precedence);
  if (suspects.empty()) return suspects;
  const Rank* first = suspects[0].rank;
  for (size_t i = 1; i < first->failure->origins.size(); ++i) {
    suspects.push_back({first, first->failure->origins[i]});
  }
  return suspects;
}

size_t IndexOf(const Detector& detector, int64_t step) {
  return std::ranges::lower_bound(detector.steps(), step, {}, &Step::number) -
         detector.steps().begin();
}

absl::StatusOr<std::vector<RunUp>> FindRunUp(store::Reader& reader, const Detector& detector,
                                             const Origin& origin) {
  std::vector<store::StoredStep> steps;
  for (size_t index = IndexOf(detector, origin.step.number);
       index-- > 0 && steps.size() + 1 < kRunUpSteps;) {
    if (detector.steps()[index].graph == origin.step.graph) {
      steps.insert(steps.begin(), detector.steps()[index]);
    }
  }
  HP_ASSIGN_OR_RETURN(Window window, LoadWindow(reader, origin.attempt, steps));
  std::vector<RunUp> run_up;
  const auto add = [&](const Record& last) {
    const auto history = window.extract({last.tensor, last.role});
    if (history.empty()) return;
    RunUp& series = run_up.emplace_back();
    for (const Sighting& sighting : history.mapped()) series.push_back(sighting.record);
    series.push_back(last);
  };
  add(origin.record);
  for (const Input& input : origin.inputs) {
    if (input.record && input.record->step == origin.step.number) add(*input.record);
  }
  return run_up;
}

absl::StatusOr<Spread> FindSpread(store::Reader& reader, const Rank& rank) {
  const Detector& detector = rank.detector;
  Spread spread{detector.attempt().rank, rank.failure->snapshot.step().number};
  std::set<std::string> seen;
  for (const Record& expected : detector.expected()) seen.insert(expected.tensor);
  const size_t first = IndexOf(detector, spread.step);
  for (size_t index = first; index < std::min(first + kSpreadSteps, detector.steps().size());
       ++index) {
    const int64_t step = detector.steps()[index].number;
    HP_ASSIGN_OR_RETURN(const std::vector<store::BadRecord> records,
                        reader.BadRecords(detector.attempt(), step));
    for (const store::BadRecord& bad : records) {
      if (bad.tensor->role != Role::kWeight || !seen.insert(bad.tensor->tensor).second) continue;
      spread.weights.emplace_back(*bad.tensor).step = step;
    }
  }
  return spread;
}

absl::Status DescribeFailure(store::Reader& reader, const std::vector<Suspect>& suspects,
                             Diagnosis& diagnosis) {
  const auto explain = [&](const Suspect& suspect) {
    return Explain(reader, suspect.rank->detector.attempt(), suspect.snapshot(), *suspect.record);
  };
  const Suspect& first = suspects[0];
  diagnosis.verdict = Verdict::kNonFinite;
  diagnosis.reached = first.rank->failure->reached;
  HP_ASSIGN_OR_RETURN(diagnosis.origin, explain(first));
  if (first.is_passed_on()) {
    diagnosis.origin->blind_spots.emplace_back(
        "it gathers values from ranks of which none showed a cause; watch every rank, with "
        "--ranks");
  }
  HP_ASSIGN_OR_RETURN(diagnosis.run_up, FindRunUp(reader, first.rank->detector, *diagnosis.origin));
  for (const Suspect& suspect : suspects) {
    if (suspect.record == suspect.rank->failure->origins[0]) {
      HP_ASSIGN_OR_RETURN(diagnosis.spread.emplace_back(), FindSpread(reader, *suspect.rank));
    }
    if (&suspect != &first && IsIndependent(suspect, first) &&
        diagnosis.other_origins.size() < kMostOtherOrigins) {
      HP_ASSIGN_OR_RETURN(diagnosis.other_origins.emplace_back(), explain(suspect));
    }
  }
  return absl::OkStatus();
}

// The rank's last step, or the one that was asked for.
absl::Status NoteUnfinished(Detector& detector, std::optional<int64_t> step, Diagnosis& diagnosis) {
  const std::vector<store::StoredStep>& steps = detector.steps();
  const size_t index = step ? IndexOf(detector, *step) : steps.size() - 1;
  if (index >= steps.size() || (step && steps[index].number != step)) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(const Snapshot now, detector.Load(index));
  // A first step often has a few tensors more.
  const int64_t before =
      index < 2 ? 0 : std::min(steps[index - 1].records, steps[index - 2].records);
  if (auto unfinished = FindUnfinished(now, detector.attempt().rank, before)) {
    if (detector.failure()) unfinished->turned_bad.clear();
    diagnosis.unfinished.push_back(*std::move(unfinished));
  }
  return absl::OkStatus();
}

absl::Status NoteRank(store::Reader& reader, Detector& detector, std::optional<int64_t> only,
                      Diagnosis& diagnosis) {
  int64_t steps = 0;
  for (const store::StoredStep& step : detector.steps()) {
    if (step.records == 0 || (only && step.number != only)) continue;
    ++steps;
    diagnosis.records += step.records;
  }
  ++diagnosis.ranks;
  diagnosis.drops.steps += detector.attempt().drops.steps;
  diagnosis.drops.records += detector.attempt().drops.records;
  diagnosis.steps = std::max(diagnosis.steps, steps);
  HP_ASSIGN_OR_RETURN(const std::vector<store::RejectGroup> rejects,
                      reader.Rejects(detector.attempt()));
  for (const store::RejectGroup& group : rejects) diagnosis.rejects += group.count;

  if (diagnosis.skipped_steps.empty()) diagnosis.skipped_steps = detector.skipped_steps();
  std::set<std::string> listed;
  for (const Record& record : diagnosis.expected) listed.insert(record.tensor);
  std::ranges::copy_if(detector.expected(), std::back_inserter(diagnosis.expected),
                       [&](const Record& record) { return !listed.contains(record.tensor); });
  return NoteUnfinished(detector, only, diagnosis);
}

absl::Status NoteFailedAttempts(store::Reader& reader,
                                const std::vector<store::StoredAttempt>& attempts,
                                Diagnosis& diagnosis) {
  const std::vector<store::StoredAttempt> latest = LatestAttempts(attempts);
  for (const store::StoredAttempt& attempt : attempts) {
    if (diagnosis.failed_attempts.size() == kMostFailedAttempts) break;
    if (std::ranges::count(latest, attempt.id, &store::StoredAttempt::id) > 0) continue;
    Detector detector(reader, attempt);
    HP_RETURN_IF_ERROR(detector.Advance(Detector::Extent::kAllSteps));
    if (detector.failure()) {
      diagnosis.failed_attempts.push_back({attempt, *detector.failure()->origins[0]});
    }
  }
  return absl::OkStatus();
}

// Handles, strings and the scalar that marks the steps do not.
bool TellsOfHealth(const Record& tensor) {
  return !tensor.dtype || (IsNumeric(*tensor.dtype) &&
                           (IsFloating(*tensor.dtype) || WithoutSlot(tensor.tensor) != "step"));
}

// After a failure all is broken, so warnings stop short of it.
RankSteps StepsToWarnOf(const Detector& detector, const Diagnosis& diagnosis,
                        std::optional<int64_t> only) {
  RankSteps rank{detector.attempt(), TrainingSteps(detector.steps())};
  if (!rank.training.empty()) rank.last_iteration = rank.training.back().iteration;
  std::erase_if(rank.training, [&](const Step& step) {
    return (diagnosis.origin && step.iteration >= diagnosis.origin->step.iteration) ||
           (only && step.number > *only);
  });
  rank.skipped_steps = detector.skipped_steps();
  return rank;
}

}  // namespace

std::vector<store::StoredAttempt> LatestAttempts(
    const std::vector<store::StoredAttempt>& attempts) {
  std::vector<store::StoredAttempt> latest;
  for (const store::StoredAttempt& attempt : attempts) {
    if (!latest.empty() && latest.back().rank == attempt.rank) latest.pop_back();
    latest.push_back(attempt);
  }
  // A job may restart on fewer ranks.
  const auto newest = std::ranges::max_element(attempts, {}, [](const auto& attempt) {
    return std::pair(attempt.number, -attempt.first_write_us);
  });
  std::erase_if(latest, [&](const auto& attempt) {
    return attempt.number < newest->number && attempt.last_write_us < newest->first_write_us;
  });
  return latest;
}

const store::StoredAttempt& LastWritten(const std::vector<store::StoredAttempt>& attempts) {
  return *std::ranges::max_element(attempts, {}, &store::StoredAttempt::last_write_us);
}

absl::StatusOr<Diagnosis> Diagnose(store::Reader& reader,
                                   const std::vector<store::StoredAttempt>& attempts,
                                   std::optional<int64_t> step) {
  const auto scope = reader.Consistently();
  Diagnosis diagnosis;
  HP_RETURN_IF_ERROR(NoteFailedAttempts(reader, attempts, diagnosis));
  std::deque<Rank> ranks;
  for (const store::StoredAttempt& attempt : LatestAttempts(attempts)) {
    diagnosis.run = attempt.run;
    Rank& rank = ranks.emplace_back(Rank{Detector(reader, attempt)});
    HP_RETURN_IF_ERROR(rank.detector.Advance(Detector::Extent::kAllSteps));
    const std::optional<Failure>& first = rank.detector.failure();
    if (step && !(first && first->snapshot.step().number == step)) {
      HP_ASSIGN_OR_RETURN(rank.judged, rank.detector.JudgeStep(*step));
      if (rank.judged) rank.failure = &*rank.judged;
    } else if (first) {
      rank.failure = &*first;
    }
    HP_RETURN_IF_ERROR(NoteRank(reader, rank.detector, step, diagnosis));
  }
  HP_ASSIGN_OR_RETURN(const std::vector<Record> tensors, reader.Tensors(diagnosis.run));
  if (diagnosis.records == 0 || std::ranges::none_of(tensors, TellsOfHealth)) return diagnosis;

  diagnosis.verdict = Verdict::kHealthy;
  if (const std::vector<Suspect> suspects = Suspects(ranks); !suspects.empty()) {
    HP_RETURN_IF_ERROR(DescribeFailure(reader, suspects, diagnosis));
  }
  std::vector<RankSteps> to_warn_of;
  for (const Rank& rank : ranks) {
    to_warn_of.push_back(StepsToWarnOf(rank.detector, diagnosis, step));
  }
  HP_ASSIGN_OR_RETURN(Findings findings, FindWarnings(reader, to_warn_of));
  diagnosis.warnings = std::move(findings.warnings);
  diagnosis.ranks_without_trends = findings.ranks_without_trends;
  return diagnosis;
}

}  // namespace healthpill::analysis
