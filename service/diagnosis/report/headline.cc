#include "service/diagnosis/report/headline.h"

#include <fmt/format.h>

#include <algorithm>

#include "service/text/text.h"

namespace healthpill::diagnosis {
namespace {

constexpr size_t kMostRanksNamed = 3;

// "rank 1", or "ranks 1, 2, 5 and 9 more".
std::string Ranks(const std::vector<int64_t>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") +
         Abridged(ranks, kMostRanksNamed, [](int64_t rank) { return std::to_string(rank); });
}

std::vector<int64_t> StoppedRanks(const Diagnosis& diagnosis) {
  std::vector<int64_t> ranks;
  std::ranges::transform(diagnosis.attendance.stopped, std::back_inserter(ranks),
                         &StoppedRank::rank);
  return ranks;
}

std::string When(const Origin& origin) {
  if (IsOfEvaluation(origin.record)) {
    const bool is_before = origin.is_in_first_step;
    return fmt::format("in the evaluation {} step {}", is_before ? "before" : "after",
                       origin.step.number - (is_before ? 0 : 1));
  }
  const std::optional<int64_t> global = origin.step.global_step;
  return fmt::format("at step {}{}", origin.step.number,
                     global ? fmt::format(" (global step {})", *global) : "");
}

std::string OfWhichModel(const Diagnosis& diagnosis) {
  const std::vector<JudgedModel>& models = diagnosis.models;
  const auto failed = std::ranges::find(models, diagnosis.attempt, &JudgedModel::attempt);
  return models.empty() ? "" : fmt::format(" of model {}", failed - models.begin() + 1);
}

std::string Where(const Diagnosis& diagnosis) {
  const std::vector<int64_t>& missing = diagnosis.missing_ranks;
  const std::vector<int64_t> stopped = StoppedRanks(diagnosis);
  const std::vector<int64_t> blamed =
      missing.empty() ? std::vector{diagnosis.origin->attempt.rank} : missing;
  const std::string where =
      missing.empty()
          ? "on " + Ranks(blamed)
          : fmt::format("probably on {}{}", missing.size() > 1 ? "one of " : "", Ranks(blamed));
  if (std::ranges::is_permutation(stopped, blamed)) {
    return where + ", which stopped without closing";
  }
  return where + (missing.empty() ? "" : ", whose step is missing") +
         (stopped.empty() ? "" : fmt::format("; {} stopped without closing", Ranks(stopped)));
}

std::string HowFarHealthy(const Diagnosis& diagnosis) {
  const bool is_partial =
      !diagnosis.blind_spots.empty() || diagnosis.drops.records > 0 || diagnosis.gap.records > 0;
  const std::string seen = is_partial ? " as far as it could be seen" : "";
  const std::vector<StoppedRank>& stopped = diagnosis.attendance.stopped;
  if (stopped.empty()) return diagnosis.attendance.is_running && !is_partial ? " so far" : seen;
  const auto begun =
      std::ranges::find(diagnosis.unfinished, stopped[0].rank, &UnfinishedStep::rank);
  if (begun != diagnosis.unfinished.end() && !begun->ended) {
    return fmt::format(
        "{} before step {}, which began{} and never ended; {} stopped without closing",
        is_partial ? seen + "," : "", begun->step,
        begun->has_loss || begun->last_records.empty() ? "" : ", showed no loss",
        Ranks(StoppedRanks(diagnosis)));
  }
  return fmt::format(
      "{}{} {} stopped without closing", is_partial ? seen + "," : "",
      stopped[0].step ? fmt::format(" up to step {}, where", *stopped[0].step) : " except that",
      Ranks(StoppedRanks(diagnosis)));
}

std::string WithWarnings(const Diagnosis& diagnosis) {
  const int64_t warnings = std::ssize(diagnosis.warnings.list);
  return warnings == 0 ? "" : ", with " + Counted(warnings, "warning");
}

}  // namespace

std::string Headline(const Diagnosis& diagnosis) {
  const std::string& run = diagnosis.run;
  if (diagnosis.verdict == Verdict::kDiverged) {
    return fmt::format("Run {} diverged {}{}{}.", run, When(*diagnosis.origin),
                       OfWhichModel(diagnosis),
                       diagnosis.diverged && diagnosis.diverged->began_on_one_rank
                           ? ", on " + Ranks({diagnosis.origin->attempt.rank})
                           : "");
  }
  if (diagnosis.origin) {
    return fmt::format("Run {} went wrong {}{}, {}.", run, When(*diagnosis.origin),
                       OfWhichModel(diagnosis), Where(diagnosis));
  }
  if (diagnosis.verdict == Verdict::kNoData) {
    if (run.empty()) return "No data.";
    const std::vector<int64_t> stopped = StoppedRanks(diagnosis);
    return fmt::format(
        "No data for run {}{}.", run,
        stopped.empty() ? "" : fmt::format(", where {} stopped without closing", Ranks(stopped)));
  }
  const int64_t job_ranks = diagnosis.attendance.job_ranks;
  const std::string ranks = job_ranks > diagnosis.ranks
                                ? fmt::format("{} of {} ranks", diagnosis.ranks, job_ranks)
                                : Counted(diagnosis.ranks, "rank");
  const std::string models =
      diagnosis.models.empty() ? "" : fmt::format(" of {} models", diagnosis.models.size());
  return fmt::format("Run {} is healthy{}{}: {}{} on {}, {}.", run, HowFarHealthy(diagnosis),
                     WithWarnings(diagnosis), Counted(diagnosis.steps, "step"), models, ranks,
                     Counted(diagnosis.records, "record"));
}

}  // namespace healthpill::diagnosis
