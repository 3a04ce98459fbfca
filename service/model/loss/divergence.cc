#include "service/model/loss/divergence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"

namespace healthpill {
namespace {

constexpr size_t kStepsOfABaseline = 16;
constexpr size_t kFewestStepsOfABaseline = 8;

// A long run's spikes take longer to pass, so the patience is a share of the run, within bounds.
constexpr int64_t kLeastPatience = 20;
constexpr int64_t kMostPatience = 200;
constexpr int64_t kStepsPerStepOfPatience = 50;

constexpr size_t kFewestStepsOfAnExplosion = 4;
constexpr size_t kLongestExcursion = 4 * kMostPatience;

// The rise that undoes learning. A curriculum or a new term of the loss brings a smaller one. A
// loss that has fallen by many orders of magnitude is judged by those.
double LostProgress(double progress, double level) { return std::min(progress / 3, 100 * level); }

}  // namespace

Finding ToFinding(const Divergence& divergence, std::string loss) {
  return {.kind = std::string(Divergence::kKind),
          .tensor = std::move(loss),
          .role = Role::kActivation,
          .found_step = divergence.found_step,
          .first_step = divergence.first_step,
          .last_step = divergence.last_step,
          .is_confirmed = true,
          .evidence = absl::StrFormat("rose from about %.3g to %.3g", divergence.earlier_level,
                                      divergence.level)};
}

Fact RecoveryFact(const Divergence& divergence) {
  return {.kind = std::string(Fact::kRecoveryLevel),
          .step = divergence.found_step,
          .value = absl::StrFormat("%.17g", divergence.recovery_level)};
}

std::optional<Divergence> DivergenceDetector::Note(int64_t step, const StepLoss& loss) {
  if (!loss.value()) return std::nullopt;
  const double value = *loss.value();
  traits_.Note(loss);
  if (divergence_) return NoteAfterDivergence(step, value);
  if (baseline_steps_ == 0) first_ = value;

  if (excursion_.empty()) {
    limit_ = FindLimit();
    const bool has_baseline = baseline_losses_.size() > 0;
    if (has_baseline) DateTheRise(step, value);
    if (!has_baseline || value <= limit_.threshold) {
      AddToBaseline(value);
      return std::nullopt;
    }
  }
  excursion_.push_back(value);
  const auto near =
      std::ranges::count_if(excursion_, [&](double each) { return each <= limit_.threshold; });
  if (near > 2 + std::ssize(excursion_) / 8) {
    EndExcursion();
  } else if (HasStayed()) {
    const double level = limit_.baseline.level;
    divergence_ = {rising_since_.value_or(step), step, level, Median(excursion_),
                   level + (limit_.threshold - level) / 3};
  }
  return divergence_;
}

void DivergenceDetector::ForgetRecentSteps() {
  baseline_losses_.Clear();
  excursion_.clear();
  best_.reset();
  rising_since_.reset();
  divergence_.reset();
}

std::optional<Divergence> DivergenceDetector::explosion() const {
  if (divergence_ || excursion_.size() < kFewestStepsOfAnExplosion) return std::nullopt;
  const double level = limit_.baseline.level;
  const double high = Median(std::span(excursion_).last(kFewestStepsOfAnExplosion));
  const bool may_be_a_spike =
      std::ssize(excursion_) < kLeastPatience && excursion_.back() < Median(excursion_) / 2;
  // The longer it has been high, the less high it need be.
  const double factor = std::ssize(excursion_) < 2 * kLeastPatience ? 10 : 2;
  if (high - level < factor * (limit_.threshold - level) || may_be_a_spike) return std::nullopt;
  return Divergence{
      .first_step = rising_since_.value_or(0), .earlier_level = level, .level = Median(excursion_)};
}

// In tiny batches, outliers are the noise: most examples may cost nothing, and the others much.
DivergenceDetector::Baseline DivergenceDetector::RecentBaseline() const {
  const auto all = baseline_losses_.all();
  return {Median(baseline_losses_.Last(kStepsOfABaseline)),
          traits_.has_erratic_batches() ? NoiseWithOutliers(all) : Noise(all)};
}

DivergenceDetector::Limit DivergenceDetector::FindLimit() const {
  const Baseline recent = RecentBaseline();
  // This limit holds for any loss. One below 1 may only be leaving its start.
  const double factor = baseline_losses_.size() < 4 ? 1000 : 10;
  if (!traits_.measures_quality()) return {recent, std::max(1.0, factor * peak_)};
  const double highest = LargestAbsolute(baseline_losses_.all());
  Limit limit{recent, std::max({1.0, factor * highest, LostProgress(first_, highest)})};

  const auto tighten = [&](const Limit& other) {
    if (other.threshold < limit.threshold) limit = other;
  };
  if (baseline_losses_.size() < kStepsOfABaseline && !traits_.has_erratic_batches()) {
    tighten({{first_, 0}, std::max(1.0, 8 * std::max(first_, recent.level))});
  }
  // A few steps do not show all of the noise, and a noisy loss wanders.
  if (baseline_losses_.size() >= kFewestStepsOfABaseline)
    tighten(LimitAbove(recent, IsSmooth(recent) ? 1 : 3));
  // The recent baseline follows a slow rise, which this one shows.
  if (best_) tighten(LimitAbove(*best_, 10));
  return limit;
}

// A model that has learned must lose a good part of that. One that has not must get far worse.
DivergenceDetector::Limit DivergenceDetector::LimitAbove(Baseline baseline,
                                                         double factor_without_progress) const {
  const auto [level, noise] = baseline;
  const double progress = first_ - level;
  if (progress <= std::max(4 * noise, first_ / 5)) {
    return {baseline, std::max(1.0, level + std::max(6 * noise, factor_without_progress * level))};
  }
  const double lost = std::max(LostProgress(progress, level), progress / 50);
  return {baseline, level + std::max({4 * noise, level / 4, level - progress, lost})};
}

// A slow rise began where the level left the baseline, and a jump in its own step.
void DivergenceDetector::DateTheRise(int64_t step, double loss) {
  const auto [level, noise] = limit_.baseline;
  const double tolerance =
      std::max(3 * noise, std::min((limit_.threshold - level) / 8, std::abs(level)));
  const bool is_far = loss > limit_.threshold;
  const bool is_level_usual =
      Median(baseline_losses_.Last(kFewestStepsOfABaseline)) <= level + tolerance / 2;
  if (!is_far && loss <= level + tolerance && is_level_usual) {
    rising_since_.reset();
  } else if (!rising_since_ ||
             loss - level > 8 * std::max(baseline_losses_.Last(1)[0] - level, tolerance / 2)) {
    rising_since_ = step;
  }
}

void DivergenceDetector::AddToBaseline(double loss) {
  baseline_losses_.Add(loss);
  ++baseline_steps_;
  peak_ = std::max(peak_, std::abs(loss));
  const Baseline recent = RecentBaseline();
  if (IsSmooth(recent) && (!best_ || recent.level < best_->level)) best_ = recent;
}

// A noisy loss that rises looks smooth beside its earlier steps, so the latest count by themselves
// too.
bool DivergenceDetector::IsSmooth(Baseline recent) const {
  return baseline_losses_.size() >= kStepsOfABaseline &&
         std::max(recent.noise, Noise(baseline_losses_.Last(kStepsOfABaseline))) <=
             kSmoothNoise * recent.level;
}

void DivergenceDetector::EndExcursion() {
  for (const double loss : std::exchange(excursion_, {})) AddToBaseline(loss);
}

// A spike that is on its way back has not stayed.
bool DivergenceDetector::HasStayed() const {
  const auto patience = static_cast<size_t>(
      std::clamp(baseline_steps_ / kStepsPerStepOfPatience, kLeastPatience, kMostPatience));
  if (excursion_.size() < patience) return false;
  const auto last = std::span(excursion_).last(patience);
  const double earlier = Median(last.first(patience / 2));
  const double later = Median(last.last(patience / 2));
  const double level = limit_.baseline.level;
  return later > limit_.threshold &&
         (later - level >= 0.9 * (earlier - level) || excursion_.size() >= kLongestExcursion);
}

std::optional<Divergence> DivergenceDetector::NoteAfterDivergence(int64_t step, double loss) {
  excursion_.push_back(loss);
  excursion_.erase(excursion_.begin(), excursion_.end() - kStepsOfARecovery);
  if (Median(excursion_) > divergence_->recovery_level) return std::nullopt;
  EndExcursion();
  rising_since_.reset();
  divergence_->last_step = step;
  return std::exchange(divergence_, std::nullopt);
}

}  // namespace healthpill
