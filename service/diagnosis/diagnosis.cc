#include "service/diagnosis/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "kernels/status_macros.h"
#include "service/diagnosis/models.h"
#include "service/diagnosis/told_failure.h"
#include "service/diagnosis/trace/culprit.h"

namespace healthpill::diagnosis {
namespace {

constexpr size_t kRunUpSteps = 16;
constexpr size_t kMostRunUps = 5;
constexpr size_t kSpreadSteps = 4;
constexpr size_t kMostOtherOrigins = 4;

// The last steps before the origin's; and the last full ones, for the tensors that light steps
// lack.
std::vector<store::StepKey> RunUpSteps(const Detector& detector, const Origin& origin) {
  std::vector<store::StepKey> steps;
  size_t full_steps = 0;
  for (size_t index = detector.IndexOf(origin.step.number);
       index-- > 0 && full_steps + 1 < kRunUpSteps;) {
    const Step& step = detector.steps()[index];
    if (step.graph != origin.step.graph || (step.filtered && steps.size() + 1 >= kRunUpSteps)) {
      continue;
    }
    steps.insert(steps.begin(), {&origin.attempt, step.number});
    full_steps += step.filtered ? 0 : 1;
  }
  return steps;
}

absl::StatusOr<std::vector<RunUp>> FindRunUp(store::Reader& reader, const Detector& detector,
                                             const Origin& origin) {
  HP_ASSIGN_OR_RETURN(const auto records, reader.RecordsOfEach(RunUpSteps(detector, origin),
                                                               std::nullopt, /*only_bad=*/false));
  std::vector<RunUp> run_up;
  std::set<std::pair<std::string, Role>> listed;
  const auto add = [&](const Record& last) {
    if (run_up.size() == kMostRunUps || !IsFloating(last.dtype.value_or(DType::kBool)) ||
        !listed.emplace(last.tensor, last.role).second)
      return;
    RunUp series;
    for (const Record& record : records | std::views::join) {
      if (record.tensor != last.tensor || record.role != last.role ||
          !std::holds_alternative<Pill>(record.summary))
        continue;
      KeepWorstOfStep(series, record);
    }
    series.push_back(last);
    if (series.size() > kRunUpSteps) series.erase(series.begin(), series.end() - kRunUpSteps);
    if (series.size() > 1) run_up.push_back(std::move(series));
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
  const Dataflow& flow = rank.failure->snapshot.flow();
  std::set<std::string> seen;
  for (const Record& expected : detector.expected()) seen.insert(expected.tensor);
  const size_t first = detector.IndexOf(spread.step);
  std::vector<store::StepKey> steps;
  for (size_t i = first; i < std::min(first + kSpreadSteps, detector.steps().size()); ++i) {
    steps.push_back({&detector.attempt(), detector.steps()[i].number});
  }
  HP_ASSIGN_OR_RETURN(const auto records, reader.BadRecordsOfEach(steps, std::nullopt));
  for (size_t i = 0; i < steps.size(); ++i) {
    // By name, since stores differ in their ids.
    std::map<std::string, const Record*> weights;
    for (const store::BadRecord& bad : records[i]) {
      if (bad.tensor->role == Role::kWeight) weights[bad.tensor->tensor] = bad.tensor;
    }
    for (const auto& [name, weight] : weights) {
      // TensorFlow may read one variable many times.
      const Node* variable = flow.VariableBehind(flow.Producer(name));
      if (seen.contains(name) || !seen.insert(variable != nullptr ? variable->name : name).second) {
        continue;
      }
      spread.weights.emplace_back(*weight).step = steps[i].step;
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
  if (first.snapshot().OpHas(*first.record, op::kIsCollective)) {
    diagnosis.origin->blind_spots.emplace_back(
        "it gathers values from ranks of which none showed a cause; watch every rank, with "
        "--ranks");
  }
  diagnosis.origin->is_from_another_rank =
      CameByCollective(first) ||
      (std::max(diagnosis.ranks, diagnosis.attendance.job_ranks) > 1 && IsVictim(first));
  std::ranges::copy(diagnosis.blind_spots, std::back_inserter(diagnosis.origin->blind_spots));
  if (const Gap& gap = diagnosis.gap;
      gap.records > 0 && gap.first_step <= diagnosis.origin->step.number) {
    diagnosis.origin->blind_spots.push_back(fmt::format(
        "records from step {} to step {} were discarded", gap.first_step, gap.last_step));
  }
  HP_ASSIGN_OR_RETURN(diagnosis.run_up, FindRunUp(reader, first.rank->detector, *diagnosis.origin));
  for (const Suspect& suspect : suspects) {
    if (suspect.record == suspect.rank->failure->origins[0]) {
      HP_ASSIGN_OR_RETURN(diagnosis.spread.emplace_back(), FindSpread(reader, *suspect.rank));
      for (const Peer& peer : suspect.rank->peers) {
        diagnosis.spread.push_back({peer.attempt->rank, suspect.snapshot().step().number});
      }
    }
    if (&suspect != &first && IsIndependent(suspect, first) &&
        diagnosis.other_origins.size() < kMostOtherOrigins) {
      HP_ASSIGN_OR_RETURN(diagnosis.other_origins.emplace_back(), explain(suspect));
    }
  }
  return absl::OkStatus();
}

// The rank's last step, or the one that was asked for. Of a peer that stopped elsewhere, the last
// tensors are not read.
absl::Status NoteUnfinished(Rank& rank, std::optional<int64_t> step, Diagnosis& diagnosis) {
  Detector& detector = rank.detector;
  const std::vector<store::StoredStep>& steps = detector.steps();
  const size_t index = step ? detector.IndexOf(*step) : steps.size() - 1;
  if (index >= steps.size() || (step && steps[index].number != step)) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(const Snapshot now, detector.Load(index));
  HP_ASSIGN_OR_RETURN(const bool is_short, IsShort(detector, index, now));
  std::optional<UnfinishedStep> unfinished = FindUnfinished(now, rank.attempt->rank, is_short);
  if (unfinished) {
    HP_ASSIGN_OR_RETURN(const TrainerFacts trainer, detector.LoadTrainerFacts());
    if (trainer.halted_steps.contains(unfinished->step) ||
        trainer.left_over_step == unfinished->step) {
      return absl::OkStatus();
    }
    if (detector.failure()) unfinished->turned_bad.clear();
    diagnosis.unfinished.push_back(*unfinished);
  }
  for (const auto& [attempt, last] : rank.peers) {
    if (!last || last->number != step.value_or(last->number) || last->skipped) continue;
    const store::StoredStep& own = steps[detector.IndexOf(last->number)];
    // Ranks differ in which steps are light, and in the blocks that those read.
    const bool lags = last->filtered || own.filtered ? !last->ended : last->records < own.records;
    if (last->number == steps[index].number && last->records == steps[index].records) {
      if (unfinished) diagnosis.unfinished.emplace_back(*unfinished).rank = attempt->rank;
    } else if (lags) {
      diagnosis.unfinished.push_back({attempt->rank, last->number, last->ended});
    }
  }
  return absl::OkStatus();
}

// What was not seen, not stored, or removed.
absl::Status NoteMissingData(store::Reader& reader, store::AttemptSpan attempts,
                             Diagnosis& diagnosis) {
  for (const store::StoredAttempt& attempt : attempts) {
    diagnosis.drops.steps += attempt.drops.steps;
    diagnosis.drops.records += attempt.drops.records;
    diagnosis.gap.Add(attempt.gap);
    diagnosis.thinned_steps += attempt.thinned_steps;
  }
  HP_ASSIGN_OR_RETURN(const auto facts, reader.Facts(attempts));
  for (const Fact& fact : facts | std::views::join) {
    if (fact.kind == Fact::kBlindSpot) diagnosis.blind_spots.insert(fact.subject);
  }
  HP_ASSIGN_OR_RETURN(const auto rejects, reader.Rejects(attempts));
  std::map<std::string, int64_t> tensors_by_reason;
  int64_t tensors = 0;
  for (const auto& [reject, count] : rejects | std::views::join) {
    diagnosis.rejects += count;
    if (reject.tensor.empty()) continue;
    tensors += count;
    tensors_by_reason[reject.reason] += count;
  }
  HP_ASSIGN_OR_RETURN(const int64_t records, tensors > 0 ? reader.CountRecords(attempts) : 0);
  if (tensors > records && diagnosis.thinned_steps == 0) {
    diagnosis.why_no_pills = std::ranges::max_element(tensors_by_reason, {}, [](const auto& each) {
                               return each.second;
                             })->first;
  }
  return absl::OkStatus();
}

absl::Status NoteRank(Rank& rank, std::optional<int64_t> only, Diagnosis& diagnosis) {
  const Detector& detector = rank.detector;
  int64_t steps = std::ranges::count_if(detector.steps(), [&](const store::StoredStep& step) {
    return step.records > 0 && step.number == only.value_or(step.number);
  });
  if (steps > 1 && !detector.steps().back().skipped) {
    // An evaluation or a prediction after the last step is stored as one more.
    HP_ASSIGN_OR_RETURN(const TrainerFacts trainer, rank.detector.LoadTrainerFacts());
    HP_ASSIGN_OR_RETURN(const Snapshot last, rank.detector.Load(detector.steps().size() - 1));
    const bool is_extra = !last.records().empty() && (IsOfEvaluation(last.records()[0]) ||
                                                      trainer.left_over_step == last.step().number);
    steps -= is_extra ? 1 : 0;
  }
  if (steps >= diagnosis.steps) {
    diagnosis.steps = steps;
    diagnosis.summarized_steps = std::ranges::count_if(detector.steps(), [&](const Step& step) {
      return step.is_summary && step.number == only.value_or(step.number);
    });
  }

  if (diagnosis.skipped_steps.empty()) diagnosis.skipped_steps = detector.skipped_steps();
  diagnosis.has_dropped_steps |= detector.has_dropped_steps();
  if (diagnosis.expected.empty()) diagnosis.expected_rank = detector.attempt().rank;
  std::set<std::string> listed;
  for (const Record& record : diagnosis.expected) listed.insert(record.tensor);
  std::ranges::copy_if(detector.expected(), std::back_inserter(diagnosis.expected),
                       [&](const Record& record) { return !listed.contains(record.tensor); });
  return NoteUnfinished(rank, only, diagnosis);
}

absl::Status NoteFailedAttempts(store::Reader& reader, std::vector<store::StoredAttempt> attempts,
                                store::AttemptSpan latest, Diagnosis& diagnosis) {
  std::set<int64_t> ids;
  for (const store::StoredAttempt& attempt : latest) ids.insert(attempt.id);
  std::erase_if(attempts, [&](const auto& attempt) { return ids.contains(attempt.id); });
  HP_ASSIGN_OR_RETURN(const std::deque<Rank> earlier, ExamineRanks(reader, attempts, std::nullopt));
  for (const Rank& rank : earlier) {
    if (rank.failure == nullptr) continue;
    diagnosis.failed_attempts.push_back({rank.detector.attempt(), *rank.failure->origins[0]});
  }
  return absl::OkStatus();
}

// False for handles, strings and the scalar that marks the steps.
bool TellsOfHealth(const Record& tensor) {
  return !tensor.dtype || (IsNumeric(*tensor.dtype) &&
                           (IsFloating(*tensor.dtype) || WithoutSlot(tensor.tensor) != "step"));
}

// The steps that ran the graph with the most records.
std::vector<store::StoredStep> TrainingSteps(std::vector<store::StoredStep> steps) {
  std::map<std::optional<int64_t>, int64_t> records;
  for (const store::StoredStep& step : steps) records[step.graph] += step.records;
  const auto most =
      std::ranges::max_element(records, {}, [](const auto& each) { return each.second; });
  std::erase_if(steps,
                [&](const auto& step) { return step.graph != most->first || step.records == 0; });
  return steps;
}

std::span<const Segment> PastOf(std::span<const Timeline> timelines, int64_t rank) {
  const auto timeline = std::ranges::lower_bound(timelines, rank, {}, &Timeline::rank);
  return timeline != timelines.end() ? timeline->past() : std::span<const Segment>();
}

// Counts in what earlier attempts did before the latest ones went on from them.
absl::Status NotePast(store::Reader& reader, std::span<const Timeline> timelines,
                      store::AttemptSpan latest, Diagnosis& diagnosis) {
  std::map<std::pair<int64_t, int64_t>, std::vector<store::StoredAttempt>> by_steps;
  for (const Attempt& attempt : latest) {
    for (const auto& [earlier, steps] : PastOf(timelines, attempt.rank)) {
      by_steps[{steps.first, steps.last}].push_back(earlier);
    }
  }
  std::map<int64_t, int64_t> steps_by_rank;
  int64_t most_steps = 0;
  for (const auto& [steps, attempts] : by_steps) {
    HP_ASSIGN_OR_RETURN(const auto digests, reader.Digests(attempts, {steps.first, steps.second},
                                                           store::Reader::kOnePart));
    for (size_t i = 0; i < attempts.size(); ++i) {
      if (digests[i].empty()) continue;
      most_steps = std::max(most_steps, steps_by_rank[attempts[i].rank] += digests[i][0].steps);
      diagnosis.records += digests[i][0].records;
    }
  }
  diagnosis.steps += most_steps;
  const Timeline& lowest =
      *std::ranges::lower_bound(timelines, latest[0].rank, {}, &Timeline::rank);
  const std::span<const Segment> segments = lowest.segments();
  for (size_t i = 1; i < segments.size(); ++i) {
    if (segments[i].attempt.number < segments[i - 1].attempt.number) continue;
    diagnosis.restarts.push_back({segments[i].attempt.number, segments[i].steps.first});
  }
  return absl::OkStatus();
}

// Warnings and divergence stop short of a non-finite value, after which everything is broken.
absl::Status NoteFindings(store::Reader& reader, const std::deque<Rank>& ranks,
                          std::span<const Timeline> timelines, std::optional<int64_t> only,
                          Diagnosis& diagnosis) {
  std::deque<std::vector<store::StoredStep>> trainings;
  std::vector<RankSteps> to_warn_of;
  for (const Rank& rank : ranks) {
    const std::span<const store::StoredStep> training =
        trainings.emplace_back(TrainingSteps(rank.detector.steps()));
    const auto is_reported = [&](const Step& step) {
      return (!diagnosis.origin || step.iteration < diagnosis.origin->step.iteration) &&
             step.number <= only.value_or(step.number);
    };
    const auto add = [&](const store::StoredAttempt* attempt, int64_t last_number) {
      const std::span own(training.begin(),
                          std::ranges::upper_bound(training, last_number, {}, &Step::number));
      const std::span reported(own.begin(), std::ranges::partition_point(own, is_reported));
      if (reported.empty()) return;
      to_warn_of.push_back(
          {attempt, reported, own.back().iteration, PastOf(timelines, attempt->rank)});
    };
    add(rank.attempt, INT64_MAX);
    for (const auto& [attempt, last] : rank.peers) {
      if (last) add(attempt, last->number);
    }
  }
  std::ranges::sort(to_warn_of, {}, [](const RankSteps& rank) { return rank.attempt->rank; });
  HP_ASSIGN_OR_RETURN(diagnosis.warnings,
                      FindWarnings(reader, to_warn_of, diagnosis.origin.has_value()));
  if (diagnosis.warnings.divergences.empty()) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(DivergenceTrace trace,
                      TraceDivergence(reader, to_warn_of, diagnosis.warnings.divergences));
  diagnosis.verdict = Verdict::kDiverged;
  diagnosis.origin = std::move(trace.origin);
  diagnosis.diverged = std::move(trace.loss);
  return absl::OkStatus();
}

absl::Status NoteMissingRanks(store::Reader& reader, store::AttemptSpan latest,
                              Diagnosis& diagnosis) {
  Origin& origin = *diagnosis.origin;
  // TensorFlow's ranks do not agree in their step numbers.
  if (!origin.is_from_another_rank || !origin.attempt.filters_itself) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(diagnosis.missing_ranks, RanksWithoutStep(reader, latest, origin.step.number,
                                                                diagnosis.attendance.job_ranks));
  if (diagnosis.missing_ranks.empty()) return absl::OkStatus();
  origin.blind_spots.push_back(fmt::format(
      "rank {}'s own values were finite, so it got this from another rank", origin.attempt.rank));
  origin.source.reset();
  origin.between.clear();
  return absl::OkStatus();
}

absl::StatusOr<Diagnosis> DiagnoseLatest(store::Reader& reader,
                                         const std::vector<store::StoredAttempt>& attempts,
                                         std::optional<int64_t> step) {
  const std::vector<store::StoredAttempt> latest = LatestAttempts(attempts);
  Diagnosis diagnosis{
      .run = attempts[0].run, .attempt = latest[0].number, .ranks = std::ssize(latest)};
  HP_RETURN_IF_ERROR(NoteFailedAttempts(reader, attempts, latest, diagnosis));
  HP_ASSIGN_OR_RETURN(diagnosis.attendance, FindAttendance(reader, latest));
  HP_ASSIGN_OR_RETURN(
      diagnosis.records,
      reader.CountRecords(latest, step ? store::Interval{*step, *step} : store::Interval()));
  HP_ASSIGN_OR_RETURN(std::deque<Rank> ranks, ExamineRanks(reader, latest, step));
  for (Rank& rank : ranks) HP_RETURN_IF_ERROR(NoteRank(rank, step, diagnosis));
  // Only now, since reading the steps of a file may have shown damage.
  HP_RETURN_IF_ERROR(NoteMissingData(reader, latest, diagnosis));
  HP_ASSIGN_OR_RETURN(const store::Tensors* tensors, reader.TensorsOf(diagnosis.run));
  if (diagnosis.records == 0 ||
      std::ranges::none_of(*tensors, TellsOfHealth, &store::Tensors::value_type::second)) {
    return diagnosis;
  }

  if (diagnosis.why_no_pills.empty()) diagnosis.verdict = Verdict::kHealthy;
  std::vector<Timeline> timelines;
  if (attempts.size() > latest.size() && !step) {
    HP_ASSIGN_OR_RETURN(timelines, Timeline::OfRanks(reader, attempts));
    HP_RETURN_IF_ERROR(NotePast(reader, timelines, latest, diagnosis));
  }
  HP_ASSIGN_OR_RETURN(const std::vector<Suspect> suspects, FindSuspects(reader, ranks));
  if (!suspects.empty()) {
    HP_RETURN_IF_ERROR(DescribeFailure(reader, suspects, diagnosis));
    HP_RETURN_IF_ERROR(NoteMissingRanks(reader, latest, diagnosis));
  }
  HP_RETURN_IF_ERROR(NoteFindings(reader, ranks, timelines, step, diagnosis));
  return diagnosis;
}

absl::StatusOr<Diagnosis> DiagnoseModel(store::Reader& reader,
                                        std::vector<store::StoredAttempt> attempts,
                                        std::optional<int64_t> step) {
  if (step) {
    HP_ASSIGN_OR_RETURN(attempts, AsOfStep(reader, std::move(attempts), *step));
  }
  HP_ASSIGN_OR_RETURN(Diagnosis diagnosis, DiagnoseLatest(reader, attempts, step));
  if (!diagnosis.origin) {
    HP_RETURN_IF_ERROR(AdoptToldFailure(reader, LatestAttempts(attempts), step, diagnosis));
  }
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredAttempt> others,
                      OverlappingAttempts(reader, attempts));
  if (others.empty()) return diagnosis;

  const Warning overlap{
      {.kind = "overlap",
       .is_confirmed = true,
       .evidence = "had two trainers at once, so jobs share this run's name. Each "
                   "was diagnosed; to tell them apart, give each its own name"},
      others[0].rank};
  while (!others.empty() && !diagnosis.origin) {
    HP_ASSIGN_OR_RETURN(Diagnosis other, DiagnoseLatest(reader, others, step));
    if (other.origin) diagnosis = std::move(other);
    const std::vector<store::StoredAttempt> done = LatestAttempts(others);
    std::erase_if(others, [&](const store::StoredAttempt& attempt) {
      return std::ranges::count(done, attempt.id, &store::StoredAttempt::id) > 0;
    });
  }
  diagnosis.warnings.list.insert(diagnosis.warnings.list.begin(), overlap);
  return diagnosis;
}

}  // namespace

absl::StatusOr<Diagnosis> Diagnose(store::Reader& reader, store::AttemptSpan attempts,
                                   std::optional<int64_t> step) {
  const auto scope = reader.Consistently();
  if (attempts.empty()) return Diagnosis();
  if (std::ranges::count(attempts, store::StoredAttempt::kPartlyDeleted,
                         &store::StoredAttempt::thinned_steps) > 0) {
    return Diagnosis{.run = attempts[0].run, .thinned_steps = store::StoredAttempt::kPartlyDeleted};
  }
  HP_ASSIGN_OR_RETURN(auto by_model, SplitByModel(reader, attempts));
  std::vector<Diagnosis> models;
  for (std::vector<store::StoredAttempt>& its : by_model) {
    HP_ASSIGN_OR_RETURN(models.emplace_back(), DiagnoseModel(reader, std::move(its), step));
  }
  return CombineModels(std::move(models));
}

}  // namespace healthpill::diagnosis
