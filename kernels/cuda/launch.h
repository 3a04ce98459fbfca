// The launch that reduces one tensor, or many of any sizes and dtypes, and delivers to the host.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/device_tensor.h"
#include "kernels/host_device.h"
#include "kernels/rows.h"
#include "kernels/tally.h"

namespace healthpill::cuda {

// A tensor is cut into equal shares, each of which one block reduces. The cut depends on the
// tensor's size alone, and so do the result's bits: not on the card, nor on what else is in the
// launch.
//
// The least share is what a block loads in one trip, so that small tensors spread over the card.
// The most shares are about the blocks that an H100 holds at once, and saturate the memory of
// smaller cards.
inline constexpr size_t kLeastShareBytes = size_t{16} << 10;
inline constexpr size_t kMostSharesInATensor = 384;

// A block reduces its share in tiles of at most this size, for which the error bounds hold.
inline constexpr size_t kTileBytes = size_t{256} << 10;

constexpr size_t DivideRoundingUp(size_t a, size_t b) { return (a + b - 1) / b; }

constexpr size_t ShareBytes(size_t bytes) {
  const size_t trips = DivideRoundingUp(bytes, kMostSharesInATensor * kLeastShareBytes);
  return std::max<size_t>(1, trips) * kLeastShareBytes;
}

// Even an empty tensor has one.
constexpr uint32_t ShareCount(size_t bytes) {
  return static_cast<uint32_t>(std::max<size_t>(1, DivideRoundingUp(bytes, ShareBytes(bytes))));
}

// These fill the 4 KiB of arguments that drivers before 530 allow.
inline constexpr size_t kMostTensorsInALaunch = 64;
inline constexpr size_t kMostSentinelRanges = 64;

enum class Arrival : uint32_t {
  kAwaited,
  kRead,
  kSkipped,  // The whole launch was, and this is its last tensor.
};

// Where a tensor's tally arrives, in host memory that the device maps. The device writes `arrival`
// last, and the host resets it.
struct alignas(32) Result {
  Tally tally;
  BadRows bad_rows;
  Arrival arrival;
};

// Where a launch delivers, and what it works in.
struct Assignment {
  uint32_t place;       // In the ring of trips.
  uint16_t generation;  // Of the mailbox's owner. Zero in an empty mailbox.
  uint8_t scratch;
  bool opens_gates;
};

// A graph's arguments are fixed when it is captured, so each replay gets its assignment through
// device memory. Both words are an Assignment.
struct Mailbox {
  using Word = unsigned long long;  // NOLINT(google-runtime-int): as CUDA's atomics have it.

  Word announced;  // For the next replay.
  Word current;    // For the one that is running.
};

// The memory of a reducer, as the device addresses it.
struct Workspace {
  // A scratch has a counter for each tensor of a launch, and one for a launch that is skipped.
  static constexpr uint32_t kCountersInAScratch = kMostTensorsInALaunch + 1;

  Result* results;  // A ring of `slots`.
  // Whether each tensor has tripped its trigger. This ring is twice as long, so that the sentinels
  // of a launch that still has its slots are not overwritten.
  Trip* trips;
  // Launches that cannot overlap may share a scratch. Its counters are zero between them.
  uint32_t* counters;
  Tally* share_tallies;
  uint32_t slots;
  uint32_t shares_in_a_scratch;

  HEALTHPILL_HOST_DEVICE uint32_t places() const { return 2 * slots; }
};

// Tensors that earlier launches of the same stream have read.
struct SentinelRange {
  uint16_t distance;  // How many places the first lies before this launch's first tensor.
  uint16_t count;
};

using Sentinels = std::array<SentinelRange, kMostSentinelRanges>;

// All that a launch is told. The driver copies it.
struct Batch {
  Workspace workspace;
  const Mailbox* mailbox;  // Null unless the launch is captured.
  Assignment assignment;   // With a mailbox, only the generation counts.
  uint32_t offset;         // Of the first tensor, from the assignment's place.

  // The gate. If it has sentinels, the tensors are read only if one of those has tripped.
  uint16_t sentinel_ranges;
  uint16_t tensor_count;
  Sentinels sentinels;

  // How many shares the tensors before each have, and after the last, how many there are.
  std::array<uint16_t, kMostTensorsInALaunch + 1> first_shares;
  std::array<DeviceTensor, kMostTensorsInALaunch> tensors;

  HEALTHPILL_HOST_DEVICE uint32_t shares() const { return first_shares[tensor_count]; }

  // A gate is mostly closed, so a launch that has one starts no more blocks than a card holds.
  HEALTHPILL_HOST_DEVICE uint32_t blocks() const {
    return sentinel_ranges > 0 && shares() > kMostSharesInATensor ? kMostSharesInATensor : shares();
  }

  // Of this run of the launch. In a replay that nobody announced, it is of another generation.
  HEALTHPILL_HOST_DEVICE Assignment CurrentAssignment() const {
    if (mailbox == nullptr) return assignment;
    const Mailbox::Word word = *static_cast<const volatile Mailbox::Word*>(&mailbox->current);
    return std::bit_cast<Assignment>(word);
  }

  HEALTHPILL_HOST_DEVICE Result& ResultOf(Assignment current, uint32_t tensor) const {
    return workspace.results[(current.place + offset + tensor) % workspace.slots];
  }

  HEALTHPILL_HOST_DEVICE Trip& TripOf(Assignment current, uint32_t tensor) const {
    return workspace.trips[(current.place + offset + tensor) % workspace.places()];
  }

  HEALTHPILL_HOST_DEVICE bool HasTripped(Assignment current, SentinelRange range,
                                         uint32_t sentinel) const {
    return TripOf(current, workspace.places() - range.distance + sentinel) != Trip::kNone;
  }
};
static_assert(sizeof(Batch) <= 4096);

// Bytes in device memory.
struct Piece {
  const std::byte* data;
  uint64_t bytes;
};

// A launch that appends pieces to a ring in host memory, if a sentinel has an unusual kind of value
// and the ring has room. A word with `id` and `words` comes first, and each piece starts a word.
struct Copy {
  struct alignas(16) Word {
    uint64_t id;
    uint64_t words;
  };

  static constexpr size_t kMostPieces = 224;
  // Enough to saturate the bus. Nearly always, all of them return at once.
  static constexpr uint32_t kBlocks = 16;

  Word* ring;
  uint64_t capacity;  // In words, as are the next three.
  uint64_t* written;  // In host memory. It never wraps.
  uint64_t released;  // What the host had taken when it queued this launch.
  uint64_t words;
  uint64_t id;
  uint32_t* counter;  // Zero between launches.

  const Trip* trips;
  uint32_t places;
  uint32_t place;  // From which the sentinels' distances count.
  uint16_t sentinel_ranges;
  uint16_t piece_count;
  Sentinels sentinels;
  std::array<Piece, kMostPieces> pieces;
};
static_assert(sizeof(Copy) <= 4096);

// Each of the next four queues one kernel, and nothing else, on a stream of the current device.

// The same bytes at the same alignment give the same bits every time: whichever block of a tensor
// finishes last folds all its shares, in a fixed order.
cudaError_t Launch(const Batch& batch, cudaStream_t stream);

cudaError_t LaunchCopy(const Copy& copy, cudaStream_t stream);

// A graph has a mailbox for each of the streams that it was captured from.
inline constexpr size_t kMostStreamsInAGraph = 8;

struct Announcement {
  uint32_t count;
  std::array<Mailbox*, kMostStreamsInAGraph> mailboxes;
  std::array<Assignment, kMostStreamsInAGraph> assignments;
};

// Goes before a replay, and leaves its assignments in the mailboxes.
cudaError_t LaunchAnnouncement(const Announcement& announcement, cudaStream_t stream);

// Goes into a graph, before a stream's first captured launch. It makes the announced assignment the
// current one. If there is none of this generation, the launches after it do nothing.
cudaError_t LaunchPickup(Mailbox* mailbox, uint16_t generation, cudaStream_t stream);

// Loads the kernels onto the current device. A first launch would do it, but may wait for the
// whole device meanwhile.
cudaError_t LoadKernels();

}  // namespace healthpill::cuda
