// Takes the place of gpu.cc in a build without CUDA.
#include "python/extension/gpu.h"

namespace healthpill::python {
namespace {

absl::Status NoCuda() {
  return absl::FailedPreconditionError(
      "this healthpill was built without CUDA; install it again with nvcc on the PATH");
}

}  // namespace

absl::StatusOr<std::shared_ptr<GpuJob>> StartOnGpu(const Runs&, int, uintptr_t) { return NoCuda(); }
bool IsDone(GpuJob&) { return true; }
absl::StatusOr<Pill> Await(GpuJob&) { return NoCuda(); }

}  // namespace healthpill::python
