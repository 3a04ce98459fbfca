// Reduces tensors that already live on a GPU, so that only their pills leave it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/runtime.h"
#include "kernels/dtype.h"
#include "kernels/tally.h"

namespace healthpill::cuda {

// Contiguous values of a numeric dtype in device memory, aligned to one value.
struct DeviceTensor {
  const void* data;
  size_t bytes;
  DType dtype;
};

// Thread-safe. No call changes the caller's current device.
class InPlaceReducer {
 public:
  enum class Ticket : uint64_t {};

  // Each tensor that is enqueued and not yet collected takes a slot for every 256 KiB begun.
  static constexpr size_t kDefaultSlots = size_t{1} << 17;
  static size_t DeviceBytes(size_t slots);
  static size_t PinnedBytes(size_t slots);

  // Allocates all the memory that the reducer will ever use.
  static absl::StatusOr<std::unique_ptr<InPlaceReducer>> Create(int device,
                                                                size_t slots = kDefaultSlots);

  // Waits for work that is still on its way.
  ~InPlaceReducer();

  // Queues one launch on a stream of this device and returns without waiting. The tensors are read
  // as they are at that point of the stream, so later work on it may overwrite or free them.
  // Fails with kResourceExhausted, harmlessly, if too few slots are free.
  absl::StatusOr<Ticket> Enqueue(std::span<const DeviceTensor> tensors, cudaStream_t stream);

  // Whether Collect would return at once.
  bool IsReady(Ticket ticket);

  // Waits, asleep, for a ticket's results: one for each tensor, for ToPill. Collect each ticket
  // once, in any order; slots come free oldest first.
  absl::StatusOr<std::vector<Tally>> Collect(Ticket ticket);

 private:
  struct Memory;

  struct Pending {
    size_t first_slot;
    size_t slots;
    size_t tensors;
    Event done;
    bool collected = false;
  };

  InPlaceReducer(Context context, std::unique_ptr<Memory> memory);

  absl::Status Issue(const Pending& pending, std::span<const DeviceTensor> tensors,
                     cudaStream_t stream);
  // These need mutex_.
  std::optional<size_t> FindFreeSlots(size_t count) const;
  Pending* Find(Ticket ticket);

  const Context context_;
  std::unique_ptr<Memory> memory_;

  std::mutex mutex_;
  std::deque<Pending> pending_;      // Guarded by mutex_. Their slots form a ring.
  uint64_t oldest_ticket_ = 0;       // Guarded by mutex_. That of pending_.front().
  std::vector<Event> spare_events_;  // Guarded by mutex_.
  absl::Status failure_;             // Guarded by mutex_. After one, nothing more is enqueued.
};

}  // namespace healthpill::cuda
