// The loss, or the gradients' norm, jumps against its recent spread.
#pragma once

#include "service/model/loss/spikes.h"
#include "service/rules/totals.h"

namespace healthpill::rules {

class LossSpike {
 public:
  static constexpr std::string_view kKind = "loss_spike";
  static constexpr bool kFindsEvents = true;
  static constexpr std::array kExplains = {"spike", "growth"};

  // The finding is about the loss, or its gradient. A diagnosis then looks for the tensor that
  // moved first.
  std::optional<Evidence> OnTotals(const Totals& now) {
    const std::optional<LossJump> spike = spikes_.Note(now.loss);
    if (!spike || now.may_be_skipped) return std::nullopt;
    return Evidence{.first_step = now.step,
                    .text = fmt::format("leapt from about {:.3g} to {:.3g}", spike->earlier_level,
                                        spike->value),
                    .role = spike->is_of_loss ? Role::kActivation : Role::kGradient};
  }

 private:
  LossSpikeDetector spikes_;
};

}  // namespace healthpill::rules
