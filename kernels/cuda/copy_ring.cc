#include "kernels/cuda/copy_ring.h"

#include <algorithm>
#include <atomic>

#include "kernels/status_macros.h"

namespace healthpill::cuda {

absl::StatusOr<std::unique_ptr<CopyRing>> CopyRing::Create(InPlaceReducer& reducer, size_t bytes) {
  const DeviceScope scope(reducer.context_);
  HP_RETURN_IF_ERROR(scope.status());
  std::unique_ptr<CopyRing> ring(new CopyRing(reducer));
  // Each piece may be padded, and a copy has a header.
  ring->capacity_ = bytes / kAlignment + Copy::kMostPieces + 1;
  HP_ASSIGN_OR_RETURN(ring->memory_, PinnedMemory::Allocate((ring->capacity_ + 1) * kAlignment));
  HP_ASSIGN_OR_RETURN(std::byte* const on_device, ring->memory_.OnDevice());
  ring->on_device_ = reinterpret_cast<Copy::Word*>(on_device);
  HP_ASSIGN_OR_RETURN(ring->counter_, AllocateOnDevice(sizeof(uint32_t)));
  return ring;
}

CopyRing::~CopyRing() {
  const DeviceScope scope(reducer_.context_);
  counter_.reset();
  const PinnedMemory released = std::move(memory_);
}

absl::Status CopyRing::Enqueue(uint64_t id, std::span<const Piece> pieces, cudaStream_t stream,
                               std::span<const Ticket> gate) {
  Copy copy{.ring = on_device_,
            .capacity = capacity_,
            .written = &on_device_[capacity_].words,
            .words = 1,
            .id = id,
            .counter = reinterpret_cast<uint32_t*>(counter_.get()),
            .trips = reducer_.workspace_.trips,
            .places = reducer_.workspace_.places(),
            .piece_count = static_cast<uint16_t>(pieces.size())};
  for (const Piece& piece : pieces) copy.words += DivideRoundingUp(piece.bytes, kAlignment);
  if (pieces.size() > Copy::kMostPieces || copy.words > capacity_) {
    return absl::ResourceExhaustedError("they are too many or too large to copy");
  }
  std::ranges::copy(pieces, copy.pieces.begin());

  Ticket now{.stream = StreamId::Of(stream)};
  {
    const std::scoped_lock lock(reducer_.mutex_);
    now.first = reducer_.enqueued_tensors_;
  }
  copy.place = reducer_.PlaceOf(now.first);
  copy.sentinel_ranges = reducer_.ListSentinels(gate, now, copy.sentinels);
  if (copy.sentinel_ranges == 0) {
    return absl::FailedPreconditionError("the device cannot tell whether they are needed");
  }

  const LaunchScope scope(reducer_.context_);
  HP_RETURN_IF_ERROR(scope.status());
  HP_RETURN_IF_ERROR(RefuseCapture(stream));
  const std::scoped_lock lock(mutex_);
  if (!stream_) {
    HP_RETURN_IF_ERROR(ToStatus(cudaMemsetAsync(counter_.get(), 0, sizeof(uint32_t), stream),
                                "clearing a counter"));
    stream_ = now.stream;
  }
  if (stream_ != now.stream) return absl::FailedPreconditionError("they are on another stream");
  copy.released = released_;
  return ToStatus(LaunchCopy(copy, stream), "launching a copy");
}

std::optional<CopyRing::Copied> CopyRing::Take() {
  auto* ring = reinterpret_cast<Copy::Word*>(memory_.get());
  const std::scoped_lock lock(mutex_);
  if (std::atomic_ref(ring[capacity_].words).load(std::memory_order_acquire) == released_) {
    return std::nullopt;
  }
  const Copy::Word header = ring[released_ % capacity_];
  const uint64_t first = (released_ + 1) % capacity_;
  const uint64_t before_wrap = std::min(header.words - 1, capacity_ - first);
  Copied copied{header.id};
  copied.bytes.append(reinterpret_cast<const char*>(ring + first), before_wrap * kAlignment);
  copied.bytes.append(reinterpret_cast<const char*>(ring),
                      (header.words - 1 - before_wrap) * kAlignment);
  released_ += header.words;
  return copied;
}

}  // namespace healthpill::cuda
