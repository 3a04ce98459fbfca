#include "service/model/loss/step_loss.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "service/model/record.h"

namespace healthpill {

void StepLoss::AddActivation(std::string_view name, std::span<const int64_t> shape,
                             const Pill& pill, bool is_objective) {
  if (pill.count != 1) {
    if (shape.empty() || shape[0] == 0) return;
    const bool is_of_evaluation = name.starts_with(kEvaluationPrefix);
    if (is_of_evaluation) name.remove_prefix(kEvaluationPrefix.size());
    passes_.Add(name, {shape[0], pill.count / shape[0]});
    if (batch_size_ == 0 && !is_of_evaluation) batch_size_ = shape[0];
    return;
  }
  const LossKind kind = is_objective ? LossKind::kObjective : LossKindOf(name);
  has_validation_loss_ |= kind == LossKind::kValidation;
  if (kind < std::max(LossKind::kTerm, kind_)) return;
  if (std::exchange(kind_, kind) != kind) {
    name_ = name;
    losses_ = 0;
    sum_ = 0;
    first_ = pill.mean;
  }
  last_ = pill.mean;
  sum_ += pill.mean;
  ++losses_;
}

void StepLoss::Passes::Add(std::string_view name, Batch batch) {
  if (like_first == 0) {
    tensor = name;
    first = batch;
  }
  if (name != tensor) return;
  like_first += batch == first ? 1 : 0;
  if (batch.rows > largest.rows) largest = batch;
}

int64_t StepLoss::acting_passes() const {
  const auto& [tensor, first, largest, like_first] = passes_;
  const bool is_small = first.rows <= largest.rows / 4;
  return is_small && first.values_in_row == largest.values_in_row && !has_validation_loss_
             ? like_first
             : 0;
}

void StepLoss::AddGradient(const Pill& pill, bool is_local) {
  if (pill.count == 0) return;
  (is_local ? local_squares_ : squares_) += pill.nonfinite() > 0 ? NAN : SumOfSquares(pill);
}

std::optional<double> StepLoss::value() const {
  if (losses_ == 0 || !std::isfinite(sum_)) return std::nullopt;
  return sum_ / static_cast<double>(losses_);
}

std::optional<double> StepLoss::gradient_norm() const {
  const double squares = local_squares_ != 0 ? local_squares_ : squares_;
  return std::isfinite(squares) && squares > 0 ? std::optional(std::sqrt(squares)) : std::nullopt;
}

}  // namespace healthpill
