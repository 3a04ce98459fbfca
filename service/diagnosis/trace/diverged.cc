#include "service/diagnosis/trace/diverged.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/status_macros.h"
#include "service/diagnosis/trace/reason.h"
#include "service/model/name_pattern.h"

namespace healthpill::diagnosis {
namespace {

constexpr size_t kMostRanksTraced = 4;  // Those whose loss rose first.

// A divergence that begins this soon was never well.
constexpr int64_t kStepsOfTheStart = 4;

// The loss's record may have been thinned, or held back by the trainer.
Record FirstMoved(const DivergedLoss& loss) {
  if (!loss.movers.list.empty()) return loss.movers.list[0].first;
  return {
      .step = loss.finding.first_step, .tensor = loss.finding.tensor, .role = Role::kActivation};
}

Reason ReasonForDivergence(const DivergedLoss& loss) {
  const Movers& movers = loss.movers;
  if (movers.list.empty()) return {};
  const Mover& first = movers.list[0];
  const auto rate = [&](const Record& record) { return std::get<Pill>(record.summary).mean; };
  const RunUp& rates = movers.learning_rate;
  const auto weights = std::ranges::count_if(movers.list, [&](const Mover& each) {
    return IsParameter(each.first) && each.first.step == first.first.step;
  });
  if (first.is_data) {
    return {"the input changed before anything else", "look at the data from this step on"};
  }
  if (IsLearningRate(first.first)) {
    return {
        fmt::format("the learning rate jumped from {:.3g} to {:.3g}", first.before, first.after),
        "check the schedule"};
  }
  if (!rates.empty() && rate(rates.back()) >= 1.5 * rate(rates.front())) {
    return {fmt::format("it built up while the learning rate rose from {:.3g} to {:.3g}",
                        rate(rates.front()), rate(rates.back())),
            "lower the peak of the learning rate"};
  }
  if (weights > 1 && 2 * weights > movers.weights) {
    return {fmt::format("{} of {} weights moved at once", weights, movers.weights),
            "lower the learning rate, or clip the gradients"};
  }
  if (movers.are_sudden && first.first.tensor != loss.finding.tensor) {
    if (first.after < first.before) {
      return {"this part of the model collapsed before the rest",
              "check what feeds it, or lower its learning rate"};
    }
    return {"this part of the model ran away before the rest",
            "normalize or clip there, or lower its learning rate"};
  }
  return {};
}

absl::StatusOr<Origin> OriginOf(store::Reader& reader, const RankSteps& rank, DivergedLoss& loss) {
  Origin origin{.attempt = *rank.attempt, .record = FirstMoved(loss)};
  const auto step = std::ranges::lower_bound(rank.training, origin.record.step, {}, &Step::number);
  const bool is_stored = step != rank.training.end() && step->number == origin.record.step;
  origin.step = is_stored ? Step(*step) : Step{origin.record.step, origin.record.step};
  const bool is_from_start =
      rank.training[0].iteration == 0 && origin.step.iteration <= kStepsOfTheStart;
  if (step != rank.training.begin() && !is_from_start)
    loss.last_well_step = std::prev(step)->number;
  const Reason reason = is_from_start
                            ? Reason{"the very first updates made the loss worse",
                                     "lower the learning rate, warm it up, or scale the data"}
                            : ReasonForDivergence(loss);
  origin.why = reason.why;
  origin.remedy = reason.remedy;
  if (loss.movers.are_sudden && origin.record.tensor != loss.finding.tensor) {
    const std::string& name = origin.record.tensor;
    HP_ASSIGN_OR_RETURN(
        origin.source,
        FindSourceLine(reader, *rank.attempt,
                       rank.attempt->filters_itself ? name : std::string(WithoutSlot(name))));
  }
  return origin;
}

}  // namespace

absl::StatusOr<DivergenceTrace> TraceDivergence(store::Reader& reader,
                                                std::span<const RankSteps> ranks,
                                                std::vector<Warning> findings) {
  const auto iteration_of = [&](int64_t rank, int64_t step) {
    return RankOf(ranks, rank).IterationOf(step);
  };
  std::ranges::stable_sort(
      findings, {}, [&](const Warning& each) { return iteration_of(each.rank, each.first_step); });
  std::vector<DivergedLoss> traced;
  for (const Warning& finding : findings) {
    const auto is_same_rank = [&](const DivergedLoss& each) {
      return each.finding.rank == finding.rank;
    };
    if (traced.size() == kMostRanksTraced || std::ranges::any_of(traced, is_same_rank)) continue;
    const RankSteps& rank = RankOf(ranks, finding.rank);
    HP_ASSIGN_OR_RETURN(Movers movers, FindMovers(reader, *rank.attempt, rank.training,
                                                  finding.first_step, finding.tensor));
    traced.push_back({finding, std::move(movers)});
  }
  const auto beginning = [&](const DivergedLoss& loss) {
    const Record record = FirstMoved(loss);
    return std::pair(iteration_of(loss.finding.rank, record.step), record.order);
  };
  std::ranges::stable_sort(traced, {}, beginning);
  DivergedLoss& first = traced[0];
  // Ranks pass their damage on in the gradients, so those that it reached show it no sooner than
  // there.
  const auto is_later = [&](const DivergedLoss& other) {
    return beginning(other).first > beginning(first).first ||
           (FirstMoved(first).role == Role::kActivation &&
            FirstMoved(other).role != Role::kActivation);
  };
  first.began_on_one_rank = ranks.size() > 1 && (traced.size() == 1 || is_later(traced[1]));
  HP_ASSIGN_OR_RETURN(Origin origin, OriginOf(reader, RankOf(ranks, first.finding.rank), first));
  return DivergenceTrace{std::move(origin), std::move(first)};
}

}  // namespace healthpill::diagnosis
