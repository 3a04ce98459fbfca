// What the losses of many steps say of the kind of training.
#pragma once

#include <cstdint>

#include "service/model/loss/step_loss.h"

namespace healthpill {

class TrainingTraits {
 public:
  void Note(const StepLoss& loss);

  // Whether a lower loss means a better model. That is not so of a GAN's two losses, nor of an
  // agent's, and there is no scale for a loss that can be negative.
  bool measures_quality() const;

  // Whether the model acts between its updates, as in reinforcement learning. It then makes its own
  // data and targets, and its loss may rise as it gets better.
  bool is_agent() const;

  // Whether the step had much less data than is usual, as at the end of an epoch.
  bool is_short_batch() const { return is_short_batch_; }

  // Whether one step's loss says little of the next, as batches are tiny or differ in size.
  bool has_erratic_batches() const;

 private:
  int64_t steps_ = 0;
  bool has_been_negative_ = false;
  // Microbatches differ by chance, and rival losses keep their order from step to step.
  double last_gap_ = 0;
  int64_t gaps_ = 0;
  int64_t gaps_of_same_sign_ = 0;
  int64_t last_batch_size_ = 0;
  int64_t largest_batch_size_ = 0;
  int64_t changes_of_batch_size_ = 0;
  bool is_short_batch_ = false;
  int64_t steps_with_batch_ = 0;
  int64_t first_acting_passes_ = 0;
  int64_t early_acting_steps_ = 0;
};

}  // namespace healthpill
