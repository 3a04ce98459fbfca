#include "python/extension/triage.h"

#include <utility>

namespace healthpill::python {
namespace {

// A gradient that jumps this high is suspect even in the first steps: its square is close to
// overflowing a float32.
constexpr double kHugeGradient = 1e15;

constexpr size_t kMostNamesInARole = size_t{1} << 18;

}  // namespace

Urgency Triage::Judge(int64_t step, const Record& record) {
  const Pill* pill = record.pill();
  if (pill == nullptr) return Urgency::kHealthy;
  auto& histories = histories_.at(static_cast<size_t>(record.role));
  if (histories.size() > kMostNamesInARole) histories.clear();
  History& history = histories[record.name];

  const bool is_gradient = record.role == Role::kGradient || record.role == Role::kLocalGradient;
  const auto& reading = std::get<Reading>(record.reading);
  const DType dtype = ParseDType(reading.dtype).value_or(DType::kFloat64);
  if (is_gradient) loss_.AddGradient(*pill, record.role == Role::kLocalGradient);
  if (record.role == Role::kActivation) loss_.AddActivation(record.name, reading.shape, *pill);

  const double magnitude = Magnitude(*pill);
  const bool is_huge =
      is_gradient && magnitude >= std::max(kHugeGradient, kSpikeFactor * history.peak.magnitude());
  const bool spiked =
      history.peak.Note(step, dtype, magnitude) && IsSpike(*pill, dtype, is_gradient);

  const Kinds kinds = KindsIn(*pill);
  const bool turned_bad = (kinds & ~history.kinds) != 0;
  history.kinds |= kinds;
  if (turned_bad) return Urgency::kTurnedBad;
  return spiked || is_huge || (is_gradient && kinds != 0) ? Urgency::kSuspect : Urgency::kHealthy;
}

LossTrend Triage::EndStep(int64_t step) {
  const StepLoss loss = std::exchange(loss_, {});
  const bool has_spiked = spikes_.Note(loss).has_value();
  const std::optional<Divergence> divergence = divergence_.Note(step, loss);
  return {loss.name(), has_spiked || divergence_.is_suspect(), divergence_.rising_since(),
          divergence};
}

}  // namespace healthpill::python
