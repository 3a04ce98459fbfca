// Made-up tensors of any dtype, for checks and benchmarks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/dtype.h"

namespace healthpill {

enum class Pattern {
  kOrdinary,  // Finite values of modest size and both signs, as in healthy training.
  kMasked,    // The same under a causal mask: -Inf, or NaN if the type has no Inf, in half the
              // places.
  kAllNan,
  kAnyBits,  // Every bit pattern is as likely: NaN, denormals, and values near the maximum.
};

// `count` values, the same for the same arguments. For integers, kMasked and kAllNan are kOrdinary.
std::vector<std::byte> MakeSample(DType dtype, Pattern pattern, size_t count, uint64_t seed = 1);

}  // namespace healthpill
