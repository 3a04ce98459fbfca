// Finds the steps in which the loss, or the gradients' norm, jumps against its recent spread.
#pragma once

#include <cstdint>
#include <optional>

#include "service/model/loss/step_loss.h"
#include "service/model/loss/training_traits.h"
#include "service/model/loss/window.h"

namespace healthpill {

struct LossJump {
  bool is_of_loss;  // Or else of the gradients' norm.
  double earlier_level;
  double value;
};

class LossSpikeDetector {
 public:
  // A spike that takes several steps is given once.
  std::optional<LossJump> Note(const StepLoss& loss);

 private:
  // How much a healthy series may vary.
  enum class Spread : uint8_t { kNarrow, kWide, kShifting };

  class Series {
   public:
    // Returns the earlier level if `value` is a spike.
    std::optional<double> Note(double value, Spread spread);

   private:
    bool IsSpike(double value, double level, Spread spread) const;

    Window values_{32};
    Window excesses_{128};  // How far each was above the level of its time.
    double first_ = 0;
    double peak_ = 0;
  };

  TrainingTraits traits_;
  Series losses_;
  Series norms_;
  int64_t steps_of_silence_ = 0;  // That are left, after a spike.
};

}  // namespace healthpill
