// Copies device memory to the host at the moment when a sentinel has turned bad. By the time that
// the host hears of that, the memory has long been reused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/cuda/in_place.h"

namespace healthpill::cuda {

// Thread-safe. It serves one stream, that of its first copy. That stream must be idle before the
// ring is destroyed.
class CopyRing {
 public:
  // Each piece starts at a multiple of this.
  static constexpr size_t kAlignment = sizeof(Copy::Word);

  struct Copied {
    uint64_t id;
    std::string bytes;
  };

  // Allocates that much pinned memory. The reducer must outlive the ring.
  static absl::StatusOr<std::unique_ptr<CopyRing>> Create(InPlaceReducer& reducer, size_t bytes);
  ~CopyRing();

  // Queues one launch, and does not wait. The device copies the pieces only if a tensor of one of
  // the reducer's tickets had an unusual kind of value, and the copies before them have left room.
  // Fails harmlessly if the device could not tell, as Enqueue explains, or could never copy them.
  absl::Status Enqueue(uint64_t id, std::span<const Piece> pieces, cudaStream_t stream,
                       std::span<const Ticket> gate);

  // The oldest copy that has arrived, whose room comes free. It makes no CUDA call.
  std::optional<Copied> Take();

 private:
  explicit CopyRing(InPlaceReducer& reducer) : reducer_(reducer) {}

  InPlaceReducer& reducer_;
  uint64_t capacity_ = 0;  // In words.
  PinnedMemory memory_;    // The ring, and then how many words have been written.
  Copy::Word* on_device_ = nullptr;
  DeviceMemory counter_;

  std::mutex mutex_;  // Guards the rest.
  std::optional<StreamId> stream_;
  uint64_t released_ = 0;
};

}  // namespace healthpill::cuda
