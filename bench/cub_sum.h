// The baseline for a reduction on a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "kernels/dtype.h"

namespace healthpill::bench {

inline constexpr size_t kCubScratchBytes = size_t{1} << 20;

// Queues cub::DeviceReduce::Sum of float32, bfloat16 or float16 values on the default stream.
cudaError_t CubSum(DType dtype, const std::byte* values, size_t bytes, std::byte* scratch);

}  // namespace healthpill::bench
