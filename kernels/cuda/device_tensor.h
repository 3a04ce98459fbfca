// A tensor as the kernel takes it: small, since a launch carries dozens by value.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "absl/status/status.h"
#include "kernels/dtype.h"
#include "kernels/host_device.h"
#include "kernels/rows.h"
#include "kernels/strided.h"
#include "kernels/tally.h"

namespace healthpill::cuda {

// Runs of one length, in groups of one size. All zero for a contiguous tensor.
struct Gaps {
  uint32_t run_bytes;
  uint32_t runs_in_a_group;
  uint64_t run_stride;  // In bytes, as is the next.
  uint64_t group_stride;

  HEALTHPILL_HOST_DEVICE bool any() const { return run_bytes != 0; }

  // Takes an offset from the start of a run that leaves out the gaps, and gives the offset from the
  // start of that run's group that includes them. A GPU divides 32 bits far faster than 64.
  template <class Offset>
  HEALTHPILL_HOST_DEVICE uint64_t Widen(Offset offset, uint32_t from_run = 0) const {
    const Offset run = from_run + offset / run_bytes;
    return run / runs_in_a_group * group_stride + run % runs_in_a_group * run_stride +
           offset % run_bytes;
  }
};

// Without its gaps a tensor is `slices` equal parts, of which the nth lies in row n % `count`. The
// two numbers are equal unless it is transposed, and zero if the bad rows are not wanted.
struct Rows {
  uint32_t count;
  uint32_t slices;
};

// How a tensor has tripped its trigger.
enum class Trip : uint8_t { kNone, kLeap, kUnusualKind };

// Values of a numeric dtype in device memory, each aligned to its size.
struct DeviceTensor {
  const void* data;
  uint64_t bytes;  // Not counting gaps.
  DType dtype;

  // The trigger. Any other kind of non-finite value trips it, and has its rows found. A finite
  // magnitude of `leap` or more trips it too.
  Kinds usual = 0;
  float leap = std::numeric_limits<float>::infinity();

  Rows rows = {};
  Gaps gaps = {};

  // Of the byte that is `offset` into the tensor, not counting gaps.
  HEALTHPILL_HOST_DEVICE const std::byte* AddressOf(uint64_t offset) const {
    return static_cast<const std::byte*>(data) + (gaps.any() ? gaps.Widen(offset) : offset);
  }

  HEALTHPILL_HOST_DEVICE bool HasUnusualKind(const Tally& tally) const {
    return (KindsIn(tally) & ~usual) != 0;
  }

  HEALTHPILL_HOST_DEVICE Trip TripBy(const Tally& tally) const {
    if (HasUnusualKind(tally)) return Trip::kUnusualKind;
    return leap <= 0 || tally.max >= leap || -tally.min >= leap ? Trip::kLeap : Trip::kNone;
  }
};

// Describes each run once, however often a broadcast repeats it. `rows` is the length of the first
// axis. Gives nothing if it takes more than two strides to reach the runs.
std::optional<DeviceTensor> Describe(const Runs& runs, uint64_t rows);

// A bad address would not just fail a launch: it would take the trainer's context with it.
absl::Status Validate(const DeviceTensor& tensor);

}  // namespace healthpill::cuda
