// How the threads of a block share out a tile's values, and merge what they found.
#pragma once

#include <cuda_fp16.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cub/block/block_reduce.cuh>
#include <type_traits>

#include "kernels/census.h"
#include "kernels/format.h"

namespace healthpill::cuda {

inline constexpr uint32_t kThreads = 256;
inline constexpr uint32_t kBlocksPerMultiprocessor = 3;  // Four would spill registers.

// Every thread of the block calls this, and every thread gets the result.
template <class T>
__device__ __forceinline__ T MergeAcrossBlock(const T& mine) {
  using Reduce = cub::BlockReduce<T, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ T result;
  const T all = Reduce(storage).Reduce(mine, [](const T& a, const T& b) { return Merge(a, b); });
  if (threadIdx.x == 0) result = all;
  __syncthreads();
  return result;
}

// A tile's values: a ragged head, whole 16-byte vectors, and a ragged tail.
template <class Format>
class Tile {
 public:
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;
  static constexpr uint32_t kVectorValues = sizeof(uint4) / sizeof(Stored);

  __device__ Tile(const std::byte* data, uint32_t bytes)
      : values_(reinterpret_cast<const Stored*>(data)),
        count_(bytes / sizeof(Stored)),
        head_(Lesser<uint32_t>(
            count_, -reinterpret_cast<uintptr_t>(data) % sizeof(uint4) / sizeof(Stored))),
        vectors_((count_ - head_) / kVectorValues) {}

  __device__ uint32_t count() const { return count_; }

  // Calls `visit` with std::arrays of this thread's share of the values.
  template <uint32_t kLoadsInFlight, class Visitor>
  __device__ __forceinline__ void ForEach(Visitor visit) const {
    uint32_t i = threadIdx.x;
    if constexpr (kLoadsInFlight > 1) {
#pragma unroll 1
      for (; i + (kLoadsInFlight - 1) * kThreads < vectors_; i += kLoadsInFlight * kThreads) {
        std::array<uint4, kLoadsInFlight> loaded;
#pragma unroll
        for (uint32_t k = 0; k < kLoadsInFlight; ++k) {
          loaded[k] = __ldg(vectors() + i + k * kThreads);
        }
#pragma unroll
        for (const uint4& vector : loaded) visit(Decode(vector));
      }
    }
#pragma unroll 1
    for (; i < vectors_; i += kThreads) visit(Decode(__ldg(vectors() + i)));
    ForEachRagged(visit);
  }

  // The same for a sample: one vector a thread, from all over the tile.
  template <class Visitor>
  __device__ __forceinline__ void ForEachSampled(Visitor visit) const {
    const auto stride = Greater<uint32_t>(1, vectors_ / kThreads);
    // The odd multiplier keeps the sample from falling in a few columns of a matrix.
    const uint32_t spread = threadIdx.x * vectors_ / kThreads + threadIdx.x * 37 % stride;
    const uint32_t i = vectors_ > kThreads ? spread : threadIdx.x;
    if (i < vectors_) visit(Decode(__ldg(vectors() + i)));
    ForEachRagged(visit);
  }

 private:
  __device__ const uint4* vectors() const {
    return reinterpret_cast<const uint4*>(values_ + head_);
  }

  template <class Visitor>
  __device__ __forceinline__ void ForEachRagged(Visitor visit) const {
    const uint32_t i = threadIdx.x + (threadIdx.x < head_ ? 0 : vectors_ * kVectorValues);
    if (i < count_) visit(std::array<Value, 1>{Format::Decode(values_[i])});
  }

  // The two 16-bit floats take one instruction a value this way.
  static __device__ __forceinline__ std::array<Value, kVectorValues> Decode(const uint4& vector) {
    const auto words = std::bit_cast<std::array<uint32_t, 4>>(vector);
    const auto stored = std::bit_cast<std::array<Stored, kVectorValues>>(vector);
    std::array<Value, kVectorValues> values;
#pragma unroll
    for (uint32_t i = 0; i < kVectorValues; ++i) {
      if constexpr (std::is_same_v<Format, Float16Format>) {
        values[i] = __half2float(__ushort_as_half(stored[i]));
      } else if constexpr (std::is_same_v<Format, BFloat16Format>) {
        values[i] =
            std::bit_cast<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
      } else {
        values[i] = Format::Decode(stored[i]);
      }
    }
    return values;
  }

  const Stored* values_;
  uint32_t count_;
  uint32_t head_;
  uint32_t vectors_;
};

}  // namespace healthpill::cuda
