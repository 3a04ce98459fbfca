// Every rule, with causes before their effects, as the report lists them. docs/warnings.md
// describes each.
#pragma once

#include <tuple>

#include "service/diagnosis/rules/dead_activation.h"
#include "service/diagnosis/rules/frozen_weight.h"
#include "service/diagnosis/rules/growth.h"
#include "service/diagnosis/rules/loss_spike.h"
#include "service/diagnosis/rules/lost_update.h"
#include "service/diagnosis/rules/no_progress.h"
#include "service/diagnosis/rules/repeated_batch.h"
#include "service/diagnosis/rules/replica_drift.h"
#include "service/diagnosis/rules/same_data.h"
#include "service/diagnosis/rules/saturation.h"
#include "service/diagnosis/rules/silent_rank.h"
#include "service/diagnosis/rules/spike.h"
#include "service/diagnosis/rules/stale_gradient.h"
#include "service/diagnosis/rules/target_mismatch.h"
#include "service/diagnosis/rules/underflow.h"
#include "service/diagnosis/rules/untrained_weight.h"
#include "service/diagnosis/rules/vanished_gradient.h"

namespace healthpill::diagnosis {

using Rules = std::tuple<TargetMismatch, StaleGradient, UntrainedWeight, NoUpdate, SameData,
                         RepeatedBatch, LoadedMomentUnderflow, Saturation, DeadActivation,
                         Underflow, LossSpike, Growth, Spike, PeerSpike, SilentRank,
                         VanishedGradient, LostUpdate, FrozenWeight, ReplicaDrift, NoProgress>;

template <class Rule>
concept FindsEvents = Rule::kFindsEvents;

template <class Rule>
concept SeesTensor =
    requires { &Rule::OnRecord; } || requires { &Rule::OnStep; } || requires { &Rule::OnWeight; };

template <class Rule>
concept SeesRank = requires { &Rule::OnTotals; } || requires { &Rule::OnProbe; };

template <class Table>
struct RulesByScope;

template <class... Rule>
struct RulesByScope<std::tuple<Rule...>> {
  template <class Each, bool kIsTaken>
  using If = std::conditional_t<kIsTaken, std::tuple<Each>, std::tuple<>>;

  using OfTensor = decltype(std::tuple_cat(If<Rule, SeesTensor<Rule>>()...));
  using OfRank = decltype(std::tuple_cat(If<Rule, SeesRank<Rule>>()...));
};

template <class Table, class Visit>
void ForEachRule(Table&& rules, Visit visit) {
  std::apply([&](auto&... rule) { (visit(rule), ...); }, rules);
}

}  // namespace healthpill::diagnosis
