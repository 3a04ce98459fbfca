// One GPU as the pipeline sees it. Nothing here needs CUDA's headers, or a build with CUDA.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/dtype.h"
#include "kernels/tally.h"

namespace healthpill {

// What one card may allocate, once, when it is opened. CUDA's own context comes on top.
struct MemoryBudget {
  size_t device_bytes = size_t{32} << 20;
  size_t pinned_bytes = size_t{32} << 20;
};

// A run of whole values in a pinned buffer.
struct Part {
  size_t offset;
  size_t bytes;
  DType dtype;
};

// A fixed set of pinned buffers, each of which can be sent to the GPU and reduced. One thread may
// call Launch while another calls Await, for different buffers.
class Card {
 public:
  // One each to fill, to copy and to reduce, and one to absorb jitter.
  static constexpr size_t kBuffers = 4;
  static constexpr size_t kMaxParts = 256;
  static constexpr size_t kPartAlignment = 16;
  static constexpr size_t kSmallestBudget = size_t{2} << 20;

  // Both fail with kNotFound if this machine or this build has no GPUs at all.
  static absl::StatusOr<std::vector<std::string>> Names();
  static absl::StatusOr<std::unique_ptr<Card>> Open(int index, MemoryBudget budget);

  virtual ~Card() = default;

  // Such as "GPU 0 (NVIDIA H100 80GB HBM3)".
  virtual const std::string& name() const = 0;

  // All are the same size, a multiple of kPartAlignment. They stay readable after any failure.
  virtual std::span<std::byte> buffer(size_t index) const = 0;

  // Starts on a buffer, which must then be left unchanged until Await has succeeded. The parts are
  // in ascending order.
  virtual absl::Status Launch(size_t buffer, std::span<const Part> parts) = 0;

  // Sleeps until the tallies of that buffer's parts are in.
  virtual absl::StatusOr<std::vector<Tally>> Await(size_t buffer) = 0;
};

}  // namespace healthpill
