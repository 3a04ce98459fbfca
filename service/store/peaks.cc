#include "service/store/peaks.h"

#include <algorithm>

namespace healthpill::store {
namespace {

constexpr int64_t kStepsBeforeALeap = 3;  // For the peak to form.

// An attempt that was silent while others sent this many records has most likely ended.
constexpr int64_t kNotesUntilIdle = int64_t{1} << 24;

}  // namespace

std::optional<double> Peaks::Note(int64_t attempt_id, int64_t tensor_id, const Record& record) {
  const double magnitude = Magnitude(record.summary);
  if (magnitude == 0 || !record.dtype || !IsFloating(*record.dtype)) return std::nullopt;
  if (++notes_ % kNotesUntilIdle == 0) ForgetIdleAttempts();
  OfAttempt& attempt = attempts_[attempt_id];
  attempt.last_note = notes_;
  Peak& peak = attempt.peaks[tensor_id];
  const Peak earlier = peak;
  peak = {std::max(earlier.magnitude, magnitude), record.step,
          earlier.steps + (earlier.steps == 0 || earlier.step != record.step ? 1 : 0)};
  const bool leaps =
      earlier.steps >= kStepsBeforeALeap && magnitude >= kLeapFactor * earlier.magnitude;
  return leaps ? std::optional(earlier.magnitude) : std::nullopt;
}

void Peaks::ForgetIdleAttempts() {
  absl::erase_if(attempts_, [&](const auto& entry) {
    return notes_ - entry.second.last_note > kNotesUntilIdle;
  });
}

}  // namespace healthpill::store
