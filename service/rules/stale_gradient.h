// Gradients that were not cleared between two updates.
#pragma once

#include "service/rules/rule.h"

namespace healthpill::rules {

class StaleGradient {
 public:
  static constexpr std::string_view kKind = "stale_gradient";
  static constexpr std::array kExplains = {"loss_spike", "spike", "growth", "dead_activation",
                                           "no_progress"};

  std::optional<Evidence> OnProbe(const Probe& probe) {
    if (probe.kind != Probe::Kind::kLeftoverGradient) return std::nullopt;
    const auto is_cleared = [](const Record& record) {
      const auto& pill = std::get<Pill>(record.summary);
      return pill.zero == pill.count;
    };
    if (std::ranges::any_of(probe.tensors, is_cleared)) return std::nullopt;
    if (updates_++ == 0) first_step_ = probe.step;
    if (updates_ != kFewestUpdates) return std::nullopt;
    return Evidence{first_step_,
                    "was not cleared after the last update, so old gradients are applied again. "
                    "Call optimizer.zero_grad() once for each step()",
                    Evidence::Strength::kConclusive, probe.tensors[0].tensor, Role::kGradient};
  }

 private:
  static constexpr int64_t kFewestUpdates = 3;

  int64_t updates_ = 0;
  int64_t first_step_ = 0;
};

}  // namespace healthpill::rules
