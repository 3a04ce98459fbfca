// The launch that reduces a batch of tensors of any sizes and dtypes.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/tally.h"

namespace healthpill::cuda {

// A block reduces one tile. A tile is large enough to pay for the block's own reductions, and small
// enough that a block ends in microseconds, and gives way to the trainer's kernels.
inline constexpr size_t kTileBytes = size_t{256} << 10;

// Even an empty tensor has one.
constexpr size_t TileCount(size_t bytes) {
  return std::max<size_t>(1, (bytes + kTileBytes - 1) / kTileBytes);
}

// One tensor of a batch.
struct Segment {
  const std::byte* data;  // Aligned to one value.
  uint64_t bytes;
  uint32_t first_tile;  // The number of tiles in the segments before this one.
  DType dtype;
};

// All pointers are to device memory.
struct Batch {
  const Segment* segments;
  uint32_t segment_count;
  uint32_t tile_count;
  Tally* tile_tallies;     // Scratch, one for each tile.
  Tally* segment_tallies;  // The results.
};

// Queues the reduction on a stream of the current device. The same bytes at the same alignment give
// the same bits every time: the fold has a fixed order, and there are no atomics.
cudaError_t Launch(const Batch& batch, cudaStream_t stream);

// Loads the kernels onto the current device. A first launch would do it, but may wait for the
// whole device meanwhile.
cudaError_t LoadKernels();

}  // namespace healthpill::cuda
