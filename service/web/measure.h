// What a map's cells show of a tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/reader.h"

namespace healthpill::web {

enum class Measure : uint8_t {
  kMagnitude,
  kNorm,
  kRms,
  kZeros,   // Their share.
  kChange,  // How far the RMS is from that in the steps just before, in its own usual moves.
};

absl::StatusOr<Measure> ParseMeasure(std::string_view name);

struct Measurement {
  int64_t tensor_id;
  double value;
};

// For each of the steps, which must be in ascending order.
store::Reader::Lists<Measurement> MeasureSteps(store::Reader& reader,
                                               std::span<const store::StepKey> steps,
                                               const std::vector<int64_t>& ids, Measure measure);

}  // namespace healthpill::web
