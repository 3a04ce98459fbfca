#include "service/diagnosis/divergence/lasting.h"

#include <algorithm>
#include <limits>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "kernels/status_macros.h"
#include "service/model/loss/divergence.h"
#include "service/model/trainer_facts.h"
#include "service/rules/loss_spike.h"

namespace healthpill::diagnosis {
namespace {

std::vector<Warning> ExtractDivergences(int64_t rank, std::vector<Finding>& findings) {
  const auto is_divergence = [](const Finding& each) { return each.kind == Divergence::kKind; };
  std::vector<Warning> extracted;
  for (const Finding& finding : findings) {
    if (is_divergence(finding)) extracted.push_back({finding, rank});
  }
  std::erase_if(findings, is_divergence);
  return extracted;
}

}  // namespace

void Divergences::Take(const RankSteps& rank, std::vector<Finding>& findings,
                       std::span<const Fact> facts) {
  const int64_t last_step = rank.training.back().number;
  for (Warning& found : ExtractDivergences(rank.attempt->rank, findings)) {
    const bool lasts = !has_failed_ && found.last_step.value_or(INT64_MAX) > last_step;
    // One that is not confirmed counts only if the trainer got no further.
    const bool is_last_word =
        lasts && !found.last_step && TrainerFacts::From(facts).state != TrainerState::kRunning;
    if (found.first_step > last_step || (!found.is_confirmed && !is_last_word)) continue;
    const std::optional<int64_t> restart = RestartOfRules(facts, found);
    if (lasts && !found.last_step && restart && restart <= last_step) {
      if (found.is_confirmed) Interrupt(std::move(found), *restart - 1, facts);
    } else {
      (lasts ? lasting_ : ended_).push_back(std::move(found));
    }
  }
}

void Divergences::TakePast(int64_t rank, store::Interval steps, std::vector<Finding>& findings,
                           std::span<const Fact> facts) {
  for (Warning& found : ExtractDivergences(rank, findings)) {
    if (!found.is_confirmed || !steps.contains(found.found_step)) continue;
    if (found.last_step.value_or(INT64_MAX) > steps.last) {
      Interrupt(std::move(found), steps.last, facts);
    } else {
      ended_.push_back(std::move(found));
    }
  }
}

void Divergences::Interrupt(Warning warning, int64_t last_checked_step,
                            std::span<const Fact> facts) {
  warning.last_step.reset();
  const auto fact = std::ranges::find_if(facts, [&](const Fact& each) {
    return each.kind == Fact::kRecoveryLevel && each.step == warning.found_step;
  });
  double level = 0;
  const bool is_known = fact != facts.end() && absl::SimpleAtod(fact->value, &level);
  interrupted_.push_back(
      {std::move(warning), last_checked_step, is_known ? std::optional(level) : std::nullopt});
}

// For each interrupted one, the median of its loss in its rank's last steps, or infinity.
absl::StatusOr<std::vector<double>> Divergences::LatestLevels(
    store::Reader& reader, std::span<const RankSteps> ranks) const {
  if (interrupted_.empty()) return std::vector<double>();
  std::set<std::string> names;
  std::vector<store::StepKey> keys;
  std::vector<size_t> owners;
  for (size_t i = 0; i < interrupted_.size(); ++i) {
    const RankSteps& rank = RankOf(ranks, interrupted_[i].warning.rank);
    names.insert(interrupted_[i].warning.tensor);
    for (const Step& step :
         rank.training.last(std::min<size_t>(kStepsOfARecovery, rank.training.size()))) {
      keys.push_back({rank.attempt, step.number});
      owners.push_back(i);
    }
  }
  HP_ASSIGN_OR_RETURN(const store::Tensors* tensors, reader.TensorsOf(ranks[0].attempt->run));
  std::vector<int64_t> ids;
  for (const auto& [id, tensor] : *tensors) {
    if (tensor.role == Role::kActivation && names.contains(tensor.tensor)) ids.push_back(id);
  }
  HP_ASSIGN_OR_RETURN(const auto records, reader.RecordsOfEach(keys, ids, /*only_bad=*/false));
  std::vector<std::vector<double>> losses(interrupted_.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    for (const Record& record : records[i]) {
      const auto* pill = std::get_if<Pill>(&record.summary);
      if (pill != nullptr && pill->finite() > 0 &&
          record.tensor == interrupted_[owners[i]].warning.tensor) {
        losses[owners[i]].push_back(pill->mean);
      }
    }
  }
  std::vector<double> levels;
  levels.reserve(losses.size());
  for (const std::vector<double>& each : losses) {
    levels.push_back(each.empty() ? std::numeric_limits<double>::infinity() : Median(each));
  }
  return levels;
}

absl::StatusOr<std::vector<Warning>> Divergences::Judge(store::Reader& reader,
                                                        std::span<const RankSteps> ranks,
                                                        std::vector<Warning>& warnings) && {
  // A loss may have come back and risen again, so of each rank only the latest rise can last.
  std::ranges::stable_sort(interrupted_, std::greater(),
                           [](const Interrupted& each) { return each.warning.first_step; });
  HP_ASSIGN_OR_RETURN(const std::vector<double> levels, LatestLevels(reader, ranks));
  std::set<int64_t> diverged_ranks;
  for (const Warning& each : lasting_) diverged_ranks.insert(each.rank);
  for (size_t i = 0; i < interrupted_.size(); ++i) {
    auto& [warning, last_checked_step, recovery_level] = interrupted_[i];
    const bool is_still_high = !has_failed_ && levels[i] > recovery_level;
    if (is_still_high && diverged_ranks.insert(warning.rank).second) {
      lasting_.push_back(std::move(warning));
    } else {
      warning.last_step = last_checked_step;
      ended_.push_back(std::move(warning));
    }
  }
  for (Warning& warning : ended_) {
    warning.kind = rules::LossSpike::kKind;
    warning.order = -1;  // Sorts it before the spike with which it began.
    warnings.push_back(std::move(warning));
  }
  return std::move(lasting_);
}

}  // namespace healthpill::diagnosis
