#include "service/model/loss/step_loss.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "service/model/record.h"

namespace healthpill {

void StepLoss::AddActivation(std::string_view name, std::span<const int64_t> shape,
                             const Pill& pill, bool is_objective) {
  const bool is_of_evaluation = name.starts_with(kEvaluationPrefix);
  if (is_of_evaluation) name.remove_prefix(kEvaluationPrefix.size());
  if (pill.count != 1 && !shape.empty()) {
    passes_.Add(name, shape[0]);
    if (batch_size_ == 0 && !is_of_evaluation) batch_size_ = shape[0];
  }
  if (pill.count != 1 || is_of_evaluation) return;
  const Precedence precedence = is_objective ? Precedence::kObjective : PrecedenceOf(name);
  if (precedence == Precedence::kNoLoss || precedence < precedence_) return;
  if (std::exchange(precedence_, precedence) != precedence) {
    name_ = name;
    losses_ = 0;
    sum_ = 0;
    first_ = pill.mean;
  }
  last_ = pill.mean;
  sum_ += pill.mean;
  ++losses_;
}

void StepLoss::Passes::Add(std::string_view name, int64_t size) {
  if (of_first_size == 0) {
    tensor = name;
    first_size = size;
  }
  if (name != tensor) return;
  of_first_size += size == first_size ? 1 : 0;
  largest_size = std::max(largest_size, size);
}

int64_t StepLoss::small_passes() const {
  return passes_.first_size <= passes_.largest_size / 4 ? passes_.of_first_size : 0;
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

StepLoss::Precedence StepLoss::PrecedenceOf(std::string_view name) {
  const std::string lower = absl::AsciiStrToLower(absl::string_view(name.data(), name.size()));
  if (!absl::StrContains(lower, "loss")) return Precedence::kNoLoss;
  if (lower == "loss") return Precedence::kPlain;
  Precedence precedence = Precedence::kTotal;
  for (const absl::string_view word : absl::StrSplit(lower, absl::ByAnyChar("/_.:- "))) {
    const auto is_any = [&](auto... words) { return ((word == words) || ...); };
    if (is_any("val", "valid", "validation", "eval", "test", "dev", "scale", "best")) {
      return Precedence::kNoLoss;
    }
    if (!is_any("loss", "total", "mean", "train", "training", "metrics", "0")) {
      precedence = Precedence::kTerm;
    }
  }
  return precedence;
}

void LossHabits::Note(const StepLoss& loss) {
  has_been_negative_ |= loss.value() < 0.0;
  if (const double spread = loss.spread(); std::isnormal(spread)) {
    ++spreads_;
    spreads_of_same_sign_ += spread * std::exchange(last_spread_, spread) >= 0 ? 1 : 0;
  }
  const int64_t size = loss.batch_size();
  is_short_batch_ = size > 0 && 2 * size <= last_batch_size_;
  changes_of_batch_size_ += std::exchange(last_batch_size_, size) != size && steps_ > 0 ? 1 : 0;
  largest_batch_size_ = std::max(largest_batch_size_, size);
  ++steps_;
  // An agent acts from the start, where a generative model is only sampled now and then.
  constexpr int64_t kEarlySteps = 200;
  if (size > 0 && ++steps_with_batch_ <= kEarlySteps) early_small_passes_ += loss.small_passes();
}

bool LossHabits::is_agent() const {
  constexpr int64_t kFewestPassesOfAnAgent = 8;
  return early_small_passes_ >= kFewestPassesOfAnAgent;
}

bool LossHabits::measures_quality() const {
  const bool has_rivals = 2 * spreads_ > steps_ && 4 * spreads_of_same_sign_ > 3 * spreads_;
  return !has_been_negative_ && !has_rivals && !is_agent();
}

bool LossHabits::has_erratic_batches() const {
  constexpr int64_t kSmallestSteadyBatch = 4;
  return (largest_batch_size_ > 0 && largest_batch_size_ < kSmallestSteadyBatch) ||
         2 * changes_of_batch_size_ > steps_;
}

}  // namespace healthpill
