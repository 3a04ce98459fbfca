// A gradient that stays at zero, or has fallen to almost nothing.
#pragma once

#include "service/model/stagnation.h"
#include "service/rules/rule.h"

namespace healthpill::rules {

class VanishedGradient {
 public:
  static constexpr std::string_view kKind = "vanished_gradient";
  static constexpr std::array kExplains = {"lost_update", "frozen_weight", "no_progress"};

  std::optional<Evidence> OnStep(const Sighting& now) {
    if (!IsGradient(now.role)) return std::nullopt;
    const double magnitude = Magnitude(now.pill);
    if (initial_ == 0) initial_ = magnitude;
    const double bound = VanishedBelow(initial_);
    // A shard of an embedding may hold only unused tokens, and a critic's last bias cancels out of
    // its loss.
    const bool is_unused =
        now.is_idle || (now.is_shard && magnitude == 0) || (now.pill.count == 1 && initial_ == 0);
    tiny_.Note(now.step,
               now.pill.count > 0 && now.pill.nonfinite() == 0 && magnitude <= bound && !is_unused);
    is_zero_ = magnitude == 0 && (is_zero_ || tiny_.length() == 1);
    if (!tiny_.HasLasted(kFewestSteps)) return std::nullopt;
    return Evidence{
        tiny_.since(),
        is_zero_ ? fmt::format("has been all zero since step {}", tiny_.since())
                 : fmt::format("has vanished, from {:.3g} to below {:.3g}", initial_, bound)};
  }

 private:
  static constexpr int64_t kFewestSteps = 4;

  double initial_ = 0;  // The first magnitude that was not zero.
  Streak tiny_;
  bool is_zero_ = false;  // In all of that streak.
};

}  // namespace healthpill::rules
