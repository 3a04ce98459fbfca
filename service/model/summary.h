// Most steps of a long run are kept as summaries. A summary has the step's loss, its learning rate,
// what the user has logged, and these scalars, which stand for all its other pills.
#pragma once

#include <string_view>

#include "service/model/record.h"

namespace healthpill {

// Two steps whose inputs or trained weights have the same pills have the same digest.
inline constexpr std::string_view kInputsDigest = "summary:inputs";
inline constexpr std::string_view kWeightsDigest = "summary:weights";
inline constexpr std::string_view kGradientNorm = "summary:gradient_norm";

inline bool IsDigest(const Record& record) {
  return record.role == Role::kOther &&
         (record.tensor == kInputsDigest || record.tensor == kWeightsDigest);
}

inline bool IsGradientNorm(const Record& record) {
  return record.role == Role::kOther && record.tensor == kGradientNorm;
}

}  // namespace healthpill
