// Inputs that used to vary, and are now the same in every step.
#pragma once

#include <utility>

#include "service/rules/totals.h"

namespace healthpill::rules {

class RepeatedBatch {
 public:
  static constexpr std::string_view kKind = "repeated_batch";
  static constexpr std::array kExplains = {"vanished_gradient", "frozen_weight"};

  std::optional<Evidence> OnTotals(const Totals& now) {
    const Batch& batch = now.batch;
    const bool is_repeat =
        batch.signature != 0 && std::exchange(signature_, batch.signature) == batch.signature;
    if (!is_repeat) since_ = now.step;
    repeats_.Note(now.step, is_repeat);
    changes_.Note(now.step, !is_repeat && batch.signature != 0);
    has_varied_ |= changes_.length() >= kFewestChanges;
    if (!has_varied_ || !repeats_.HasLasted(kFewestRepeats)) return std::nullopt;
    return Evidence{since_,
                    fmt::format("has been the same in every step since step {}, as has the rest of "
                                "the batch. Check the data loader and its random seed",
                                since_),
                    Evidence::Strength::kTentative, batch.first_tensor};
  }

 private:
  static constexpr int64_t kFewestChanges = 4;
  static constexpr int64_t kFewestRepeats = 7;

  uint64_t signature_ = 0;
  int64_t since_ = 0;
  Streak repeats_;
  Streak changes_;
  bool has_varied_ = false;
};

}  // namespace healthpill::rules
