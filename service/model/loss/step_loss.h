// A step's loss and the norm of its gradients. The rules in this folder read only that, and run
// both where records are stored and in the trainer.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "kernels/pill.h"
#include "service/model/loss/kind.h"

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

  // Of a step with several losses.
  double last_minus_first() const { return last_ - first_; }

  // The first axis of the step's first array, or 0 if it has none.
  int64_t batch_size() const { return batch_size_; }

  // How often the model ran as an agent does when it acts: on rows like those that it trains on, in
  // a far smaller batch, and with no loss.
  int64_t acting_passes() const;

  // Of the rank's own gradients if they are seen, since clipping hides a spike in the others.
  std::optional<double> gradient_norm() const;

 private:
  // The sightings of the step's first array, which tell how often the model ran.
  struct Passes {
    struct Batch {
      int64_t rows = 0;
      uint64_t values_in_row = 0;

      bool operator==(const Batch&) const = default;
    };

    std::string tensor;
    Batch first;
    Batch largest;
    int64_t like_first = 0;

    void Add(std::string_view name, Batch batch);
  };

  std::string name_;
  LossKind kind_ = LossKind::kNone;  // Only the scalars of the highest kind count.
  int64_t losses_ = 0;
  double sum_ = 0;
  double first_ = 0;
  double last_ = 0;
  int64_t batch_size_ = 0;
  Passes passes_;
  bool has_validation_loss_ = false;
  double squares_ = 0;
  double local_squares_ = 0;
};

}  // namespace healthpill
