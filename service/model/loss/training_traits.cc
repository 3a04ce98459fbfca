#include "service/model/loss/training_traits.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace healthpill {
namespace {

// An agent acts at length before its first updates, or else in many of its early steps. A model
// that is only sampled now and then does neither.
constexpr int64_t kFirstSteps = 8;
constexpr int64_t kFewestPassesInFirstSteps = 8;
constexpr int64_t kEarlySteps = 200;
constexpr int64_t kFewestActingSteps = 16;

}  // namespace

void TrainingTraits::Note(const StepLoss& loss) {
  has_been_negative_ |= loss.value() < 0.0;
  if (const double gap = loss.last_minus_first(); std::isnormal(gap)) {
    ++gaps_;
    gaps_of_same_sign_ += gap * std::exchange(last_gap_, gap) >= 0 ? 1 : 0;
  }
  const int64_t size = loss.batch_size();
  is_short_batch_ = size > 0 && 2 * size <= last_batch_size_;
  changes_of_batch_size_ += std::exchange(last_batch_size_, size) != size && steps_ > 0 ? 1 : 0;
  largest_batch_size_ = std::max(largest_batch_size_, size);
  ++steps_;
  if (size == 0 || ++steps_with_batch_ > kEarlySteps || loss.acting_passes() == 0) return;
  ++early_acting_steps_;
  if (steps_with_batch_ <= kFirstSteps) first_acting_passes_ += loss.acting_passes();
}

bool TrainingTraits::is_agent() const {
  return first_acting_passes_ >= kFewestPassesInFirstSteps ||
         early_acting_steps_ >= kFewestActingSteps;
}

bool TrainingTraits::measures_quality() const {
  const bool is_adversarial = 2 * gaps_ > steps_ && 4 * gaps_of_same_sign_ > 3 * gaps_;
  return !has_been_negative_ && !is_adversarial && !is_agent();
}

bool TrainingTraits::has_erratic_batches() const {
  constexpr int64_t kSmallestSteadyBatch = 4;
  return (largest_batch_size_ > 0 && largest_batch_size_ < kSmallestSteadyBatch) ||
         2 * changes_of_batch_size_ > steps_;
}

}  // namespace healthpill
