// When a streak of skipped steps is a failure. The diagnosis and the trainer both go by this.
#pragma once

#include <cstdint>

namespace healthpill {

// A loss scale starts at 2^16 and halves with each skipped step, so by now it has collapsed.
inline constexpr int64_t kMostSkippedInARow = 16;

// A smaller scale cannot mend a loss that is not finite. A few such batches are survived, but not
// more than this many in a row.
inline constexpr int64_t kMostBadLossesInARow = 3;

// Under on_failure="skip", the trainer raises when it has left out this many updates in a row.
inline constexpr int64_t kDropsUntilFailure = 10;

// Whether a streak can be found to have become a failure at this length.
inline bool IsTellingStreak(int64_t skips) {
  return skips > kMostBadLossesInARow && skips <= kMostSkippedInARow + 1;
}

}  // namespace healthpill
