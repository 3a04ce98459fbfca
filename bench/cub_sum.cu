#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/device/device_reduce.cuh>

#include "bench/cub_sum.h"

namespace healthpill::bench {
namespace {

// The result goes at the start of the scratch memory.
template <class T>
cudaError_t SumAs(const std::byte* values, size_t bytes, std::byte* scratch) {
  constexpr size_t kResultBytes = 256;
  size_t storage_bytes = kCubScratchBytes - kResultBytes;
  return cub::DeviceReduce::Sum(scratch + kResultBytes, storage_bytes,
                                reinterpret_cast<const T*>(values), reinterpret_cast<T*>(scratch),
                                static_cast<int>(bytes / sizeof(T)));
}

}  // namespace

cudaError_t CubSum(DType dtype, const std::byte* values, size_t bytes, std::byte* scratch) {
  if (dtype == DType::kBFloat16) return SumAs<__nv_bfloat16>(values, bytes, scratch);
  if (dtype == DType::kFloat16) return SumAs<__half>(values, bytes, scratch);
  return SumAs<float>(values, bytes, scratch);
}

}  // namespace healthpill::bench
