// Values that are too small for float16 or float8.
#pragma once

#include "service/rules/totals.h"

namespace healthpill::rules {

// Gradients at the bottom of the range. One alone may be rounding errors, so many must be.
class Underflow {
 public:
  static constexpr std::string_view kKind = "underflow";
  static constexpr std::array kExplains = {"vanished_gradient", "lost_update", "frozen_weight",
                                           "no_progress"};

  std::optional<Evidence> OnTotals(const Totals& now) {
    const NarrowGradients& gradients = now.narrow_gradients;
    if (!now.may_be_skipped) {
      // Zeros alone have many causes, unless nothing else is left.
      const int64_t low = gradients.subnormal + gradients.zero;
      const bool is_telling = gradients.subnormal > 0 || low == gradients.all;
      const bool is_low = low > 0 && is_telling && 4 * low >= gradients.all;
      // A light step's few gradients can bear out a full step's, but not begin or end a streak.
      if (!now.is_light || (is_low && low_.length() > 0)) {
        low_.Note(now.step, is_low);
        if (low_.length() == 1) first_ = gradients;
      }
    }
    if (!low_.HasLasted(kFewestSteps)) return std::nullopt;
    return Evidence{low_.since(),
                    fmt::format("underflows {}: {} of {} such gradients are zero or have few bits "
                                "left. Scale the loss, or use bfloat16",
                                Name(first_.dtype), first_.subnormal + first_.zero, first_.all),
                    Evidence::Strength::kTentative, first_.first_tensor, first_.role};
  }

 private:
  static constexpr int64_t kFewestSteps = 6;

  Streak low_;
  NarrowGradients first_;  // Of the streak.
};

// Adam divides by the root of its second moment, which float16 loses long before the first.
struct LoadedMomentUnderflow {
  static constexpr std::string_view kKind = Underflow::kKind;
  static constexpr std::array kExplains = {"loss_spike", "spike"};

  static std::optional<Evidence> OnProbe(const Probe& probe) {
    if (probe.kind != Probe::Kind::kLoadedMoments || probe.tensors.size() != 2) return std::nullopt;
    const auto& first = std::get<Pill>(probe.tensors[0].summary);
    const auto& second = std::get<Pill>(probe.tensors[1].summary);
    // The first moment of a dead unit decays to a denormal, and its square to zero.
    const bool is_alive = Norm(first) > 1e-12;
    if (!is_alive || second.zero <= first.zero + second.count / 2) return std::nullopt;
    return Evidence{
        probe.step,
        fmt::format("was loaded with {} of its {} values zero, where the first moment is "
                    "not, so the next updates are far too large. Save the optimizer's "
                    "state in float32",
                    second.zero - first.zero, second.count),
        Evidence::Strength::kConclusive, probe.tensors[1].tensor, Role::kOptimizer};
  }
};

}  // namespace healthpill::rules
