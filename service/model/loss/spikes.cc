#include "service/model/loss/spikes.h"

#include <algorithm>
#include <cmath>

namespace healthpill {
namespace {

constexpr size_t kStepsOfALevel = 9;
constexpr size_t kStepsOfARamp = 4;  // A spike may build up over these.
constexpr size_t kFewestStepsBeforeASpike = 16;
constexpr int64_t kStepsOfOneSpike = 16;

}  // namespace

std::optional<LossJump> LossSpikeDetector::Note(const StepLoss& loss) {
  traits_.Note(loss);
  if (traits_.is_short_batch()) return std::nullopt;
  std::optional<LossJump> spike;
  const Spread unsteady = traits_.is_agent() ? Spread::kShifting : Spread::kWide;
  if (const std::optional<double> norm = loss.gradient_norm()) {
    if (const auto level = norms_.Note(*norm, unsteady)) spike = {false, *level, *norm};
  }
  if (const std::optional<double> value = loss.value()) {
    const bool is_steady = traits_.measures_quality() && !traits_.has_erratic_batches();
    if (const auto level = losses_.Note(*value, is_steady ? Spread::kNarrow : unsteady)) {
      spike = {true, *level, *value};
    }
  }
  if (steps_of_silence_ > 0) {
    --steps_of_silence_;
    return std::nullopt;
  }
  if (spike) steps_of_silence_ = kStepsOfOneSpike;
  return spike;
}

std::optional<double> LossSpikeDetector::Series::Note(double value, Spread spread) {
  if (values_.size() == 0) first_ = value;
  const double level = values_.size() == 0 ? value : Median(values_.Last(kStepsOfALevel));
  const bool is_spike = values_.size() >= kFewestStepsBeforeASpike && IsSpike(value, level, spread);
  values_.Add(value);
  peak_ = std::max(peak_, std::abs(value));
  excesses_.Add(std::max(0.0, value - level));
  return is_spike ? std::optional(level) : std::nullopt;
}

bool LossSpikeDetector::Series::IsSpike(double value, double level, Spread spread) const {
  if (spread == Spread::kShifting && value < 10 * peak_) return false;
  const double excess = value - level;
  const double usual_excess =
      LargestAbsolute(excesses_.all().first(excesses_.size() - kStepsOfARamp));
  if (excess <= 2.5 * usual_excess) return false;
  // Near zero a hard example is many times the level, and yet is nothing beside the start.
  if (value >= std::max(10 * (std::abs(level) + usual_excess), std::abs(first_))) return true;
  const double noise = Noise(values_.all());
  return spread == Spread::kNarrow && noise <= kSmoothNoise * level &&
         excess >= std::max({6 * noise, level / 5, std::min((first_ - level) / 10, 10 * level)});
}

}  // namespace healthpill
