// Pills of tensors on GPUs, which come later than they are asked for.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/pill.h"
#include "kernels/strided.h"

namespace healthpill::python {

// Past this, a compact copy is the cheaper way.
inline constexpr uint64_t kMostRunsOnGpu = 1024;

struct GpuJob;

// These are thread-safe, and only Await waits for a GPU. The first tensor on each device allocates
// what all later ones use.
absl::StatusOr<std::shared_ptr<GpuJob>> StartOnGpu(const Runs& runs, int device, uintptr_t stream);
bool IsDone(GpuJob& job);
absl::StatusOr<Pill> Await(GpuJob& job);

}  // namespace healthpill::python
