// The steps on show, and how they are shared out among columns.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/timeline.h"

namespace healthpill::web {

struct Span {
  store::Interval steps;
  size_t columns = 1;  // At most. Steps that were not stored take no room.
};

using StepSpan = std::span<const store::StoredStep>;

// Those that have records.
absl::StatusOr<std::vector<store::StoredStep>> StepsIn(store::Reader& reader,
                                                       const diagnosis::Timeline& timeline,
                                                       store::Interval numbers = {});

// Equal shares of these steps.
std::vector<StepSpan> ShareOut(StepSpan steps, size_t most);

// The fixed cost of reading one step, in records.
inline constexpr int64_t kStepCost = 64;

// A step that stands for some shares.
struct Sample {
  store::StepKey key;
  size_t first_share;
  size_t shares;
};

// The fullest step of each share, or of each few, so that there are about `most`. Then up to as
// many steps with findings, since those would miss a spike. In the order of steps.
absl::StatusOr<std::vector<Sample>> ChooseSamples(store::Reader& reader,
                                                  const diagnosis::Timeline& timeline,
                                                  std::span<const StepSpan> shares, size_t most);

std::vector<store::StepKey> KeysOf(std::span<const Sample> samples);

}  // namespace healthpill::web
