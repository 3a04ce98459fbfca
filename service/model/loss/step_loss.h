// A step's loss and the norm of its gradients. The rules in this folder read only that, and run
// both where records are stored and in the trainer.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "kernels/pill.h"

namespace healthpill {

// Takes a step's tensors in the order of execution.
class StepLoss {
 public:
  // `is_objective` says that the step's gradients are known to start from this tensor. An
  // evaluation's tensors count too.
  void AddActivation(std::string_view name, std::span<const int64_t> shape, const Pill& pill,
                     bool is_objective = false);
  void AddGradient(const Pill& pill, bool is_local);

  // The mean of the step's losses. Nothing if it has none, or one that is not finite.
  std::optional<double> value() const;
  const std::string& name() const { return name_; }

  // Of a step with several losses: its last less its first.
  double spread() const { return last_ - first_; }

  // The first axis of the step's first array, or 0 if it has none.
  int64_t batch_size() const { return batch_size_; }

  // How often the model ran on a batch that was far smaller than another in the step.
  int64_t small_passes() const;

  // Of the rank's own gradients if they are seen, since clipping hides a leap in the others.
  std::optional<double> gradient_norm() const;

  void Fields(auto& archive) {
    archive(name_, precedence_, losses_, sum_, first_, last_, batch_size_, passes_, squares_,
            local_squares_);
  }

 private:
  // Only the scalars with the highest one count.
  enum class Precedence : uint8_t { kNoLoss, kTerm, kTotal, kPlain, kObjective };

  // The sightings of the step's first array, which tell how often the model ran.
  struct Passes {
    std::string tensor;
    int64_t first_size = 0;
    int64_t of_first_size = 0;
    int64_t largest_size = 0;

    void Add(std::string_view name, int64_t size);
    void Fields(auto& archive) { archive(tensor, first_size, of_first_size, largest_size); }
  };

  static Precedence PrecedenceOf(std::string_view name);

  std::string name_;
  Precedence precedence_ = Precedence::kNoLoss;
  int64_t losses_ = 0;
  double sum_ = 0;
  double first_ = 0;
  double last_ = 0;
  int64_t batch_size_ = 0;
  Passes passes_;
  double squares_ = 0;
  double local_squares_ = 0;
};

// What the losses of many steps say of the kind of training.
class LossHabits {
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
  double last_spread_ = 0;
  int64_t spreads_ = 0;
  int64_t spreads_of_same_sign_ = 0;
  int64_t last_batch_size_ = 0;
  int64_t largest_batch_size_ = 0;
  int64_t changes_of_batch_size_ = 0;
  bool is_short_batch_ = false;
  int64_t steps_with_batch_ = 0;
  int64_t early_small_passes_ = 0;
};

}  // namespace healthpill
