// Reduces tensors that already live on a GPU, so that only their pills leave it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/device_tensor.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/runtime.h"
#include "kernels/rows.h"
#include "kernels/tally.h"

namespace healthpill::cuda {

// Stands for the tensors of one call.
struct Ticket {
  uint64_t first = 0;  // How many tensors came before them.
  uint32_t tensors = 0;
  StreamId stream;
};

// One tally and one set of rows for each tensor, or none at all if the gate stayed closed.
struct Findings {
  std::vector<Tally> tallies;
  std::vector<BadRows> bad_rows;

  bool skipped() const { return tallies.empty(); }
};

// Puts nothing but kernels on the caller's stream. They write their results to a ring of slots in
// host memory, where reading them takes no CUDA call and outlives a failure of the device.
//
// Thread-safe. No call changes the caller's current device, or holds a lock across a CUDA call.
class InPlaceReducer {
 public:
  // Each tensor that is enqueued and not yet collected takes a slot, whatever its size.
  static constexpr size_t kDefaultSlots = size_t{1} << 17;
  // Each stream on which launches have yet to finish takes scratch memory.
  static constexpr size_t kDefaultStreams = 16;
  static size_t DeviceBytes(size_t slots, size_t streams = kDefaultStreams);
  static size_t PinnedBytes(size_t slots);

  // Allocates all the memory that the reducer will ever use.
  static absl::StatusOr<std::unique_ptr<InPlaceReducer>> Create(int device,
                                                                size_t slots = kDefaultSlots,
                                                                size_t streams = kDefaultStreams);

  // Waits for work that is still on its way.
  ~InPlaceReducer();

  // Queues a launch for each 64 tensors on a stream of this device, and returns without waiting.
  // The tensors are read as they are at that point of the stream, so later work on it may overwrite
  // or free them. Fails harmlessly with kResourceExhausted if too few slots are free or too many
  // streams are busy, and with kFailedPrecondition during a graph capture.
  //
  // Unless `gate` is empty, the device reads the tensors only if a tensor of one of those earlier
  // tickets has tripped its trigger. The tickets may have been collected. The gate is open if one
  // is of another stream or very old, or if they lie in more than 64 separate stretches.
  absl::StatusOr<Ticket> Enqueue(std::span<const DeviceTensor> tensors, cudaStream_t stream,
                                 std::span<const Ticket> gate = {});

  // Whether Collect would return at once.
  bool IsReady(const Ticket& ticket);

  // Waits, asleep, for a ticket's results. Collect each ticket once, in any order; slots come free
  // oldest first.
  absl::StatusOr<Findings> Collect(const Ticket& ticket);

  // Whether work on this stream would become part of a CUDA graph.
  absl::StatusOr<bool> IsCapturing(cudaStream_t stream) const;

 private:
  friend class CapturedGraph;
  friend class CopyRing;

  struct Memory;

  struct Pending {
    uint64_t first;  // As in its ticket. Its slot is this, modulo the ring.
    uint32_t tensors;
    uint8_t scratch;
    uint64_t captured_call = 0;  // If it is part of a replay: the same number in each.
    bool collected = false;
  };

  // Launches with the same user run one after another. A graph that was captured from several
  // streams has as many branches, which may run side by side. Eager launches are branch 0.
  struct ScratchUser {
    StreamId stream;
    size_t branch;

    bool operator==(const ScratchUser&) const = default;
  };

  struct MailboxLease {
    Mailbox* mailbox;
    uint16_t generation;
    uint64_t used_until;  // The end of the last replay's tensors, as tickets count.
  };

  InPlaceReducer(Context context, std::unique_ptr<Memory> memory);

  static absl::Status ValidateAll(std::span<const DeviceTensor> tensors);

  // Fills in the sentinels of a ticket's first launch, and returns how many ranges they take. That
  // is none if the device could not see them all.
  uint16_t ListSentinels(std::span<const Ticket> gate, const Ticket& gated,
                         Sentinels& sentinels) const;

  // Queues the launches for a ticket's tensors, and counts in `launched` those that got one. The
  // caller has set the batch's mailbox, assignment and offset.
  absl::Status LaunchAll(Batch& batch, const Ticket& ticket, std::span<const DeviceTensor> tensors,
                         std::span<const Ticket> gate, uint32_t& launched) const;

  uint32_t PlaceOf(uint64_t nth) const { return nth % workspace_.places(); }
  Arrival ArrivalOf(uint64_t nth) const;
  bool HasArrived(const Pending& pending) const;
  absl::Status Await(const Pending& pending);
  // An error if these results will never arrive.
  absl::Status Probe(const Pending& pending);

  // These need mutex_.
  absl::Status CheckRoomFor(uint64_t tensors) const;
  absl::StatusOr<uint8_t> ScratchFor(const ScratchUser& user);
  absl::StatusOr<MailboxLease> LeaseMailbox();
  uint64_t FirstUncollected() const;
  bool IsOver(const Pending& pending) const { return pending.collected || HasArrived(pending); }
  bool WasNeverLaunched(const Pending& pending) const;
  Pending* Find(const Ticket& ticket);
  void Free(Pending& pending);

  const Context context_;
  std::unique_ptr<Memory> memory_;
  const Workspace workspace_;

  std::mutex mutex_;  // Guards the rest.
  std::deque<Pending> pending_;
  uint64_t enqueued_tensors_ = 0;
  uint64_t captured_calls_ = 0;
  std::vector<ScratchUser> scratch_users_;  // The last one of each scratch.
  std::deque<MailboxLease> free_mailboxes_;
  std::chrono::steady_clock::time_point next_probe_;
  absl::Status launch_error_;  // After one, nothing more is enqueued.
  absl::Status device_error_;
};

}  // namespace healthpill::cuda
