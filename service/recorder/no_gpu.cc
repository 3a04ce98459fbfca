// Takes the place of gpu.cc in a build without CUDA.
#include "service/recorder/gpu.h"

namespace healthpill::recorder {

bool IsReadableOnGpu(const TensorView& /*tensor*/) { return true; }

absl::StatusOr<std::shared_ptr<Job>> StartOnGpu(std::span<const TensorView> /*tensors*/,
                                                std::span<const std::shared_ptr<Job>> /*gate*/) {
  return absl::UnimplementedError("this healthpill was built without nvcc");
}

absl::Status CopyIfUnusual(uint64_t /*id*/, std::span<const TensorView> /*tensors*/,
                           std::span<const std::shared_ptr<Job>> /*gate*/,
                           uint64_t /*ring_bytes*/) {
  return absl::UnimplementedError("this healthpill was built without nvcc");
}

std::optional<std::pair<uint64_t, std::string>> TakeCopy(int /*device*/) { return std::nullopt; }

std::shared_ptr<Capture> Capture::Begin() { return nullptr; }

}  // namespace healthpill::recorder
