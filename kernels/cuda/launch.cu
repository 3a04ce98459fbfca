#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce_tile.cuh"
#include "kernels/format.h"

namespace healthpill::cuda {
namespace {

__device__ Segment SegmentOf(const Batch& batch, uint32_t tile) {
  uint32_t low = 0;
  uint32_t high = batch.segment_count;
  while (high - low > 1) {
    const uint32_t middle = (low + high) / 2;
    if (batch.segments[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return batch.segments[low];
}

// One block for each tile.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor) ReduceTiles(Batch batch) {
  const Segment segment = SegmentOf(batch, blockIdx.x);
  const uint64_t offset = uint64_t{blockIdx.x - segment.first_tile} * kTileBytes;
  const auto bytes = static_cast<uint32_t>(Lesser<uint64_t>(segment.bytes - offset, kTileBytes));
  // A real call would need a stack, which lives in local memory.
  VisitFormat(segment.dtype, [&]<class Format>(Format) __attribute__((always_inline)) {
    ReduceTile(Tile<Format>(segment.data + offset, bytes), batch.tile_tallies + blockIdx.x);
  });
}

// One block for each segment. A kernel of its own, so that no block ever waits for another.
__global__ void __launch_bounds__(kThreads) FoldTiles(Batch batch) {
  const uint32_t segment = blockIdx.x;
  const uint32_t first = batch.segments[segment].first_tile;
  const uint32_t end =
      segment + 1 < batch.segment_count ? batch.segments[segment + 1].first_tile : batch.tile_count;
  Tally tally = Tally::Empty();
  for (uint32_t tile = first + threadIdx.x; tile < end; tile += kThreads) {
    tally = Merge(tally, batch.tile_tallies[tile]);
  }
  if (end - first > 1) tally = MergeAcrossBlock(tally);
  if (threadIdx.x == 0) batch.segment_tallies[segment] = tally;
}

}  // namespace

cudaError_t Launch(const Batch& batch, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(batch.tile_count);
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  const cudaError_t error = cudaLaunchKernelEx(&config, ReduceTiles, batch);
  if (error != cudaSuccess) return error;
  config.gridDim = dim3(batch.segment_count);
  return cudaLaunchKernelEx(&config, FoldTiles, batch);
}

cudaError_t LoadKernels() {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, ReduceTiles);
  return error != cudaSuccess ? error : cudaFuncGetAttributes(&attributes, FoldTiles);
}

}  // namespace healthpill::cuda
