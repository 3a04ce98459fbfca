#include "kernels/cuda/in_place.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/launch.h"
#include "kernels/status_macros.h"

namespace healthpill::cuda {
namespace {

absl::Status Validate(const DeviceTensor& tensor) {
  const std::string name(Name(tensor.dtype));
  if (!IsNumeric(tensor.dtype)) {
    return absl::InvalidArgumentError(absl::StrCat("a ", name, " tensor has no pill"));
  }
  // A bad address would not just fail the launch: it would take the trainer's context with it.
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  if (tensor.bytes > 0 && (address == 0 || address % ValueBytes(tensor.dtype) != 0)) {
    return absl::InvalidArgumentError(absl::StrCat("a ", name, " tensor is null or misaligned"));
  }
  if (tensor.bytes % ValueBytes(tensor.dtype) != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(tensor.bytes, " bytes are not whole ", name, " values"));
  }
  return absl::OkStatus();
}

absl::Status RefuseCapture(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  HP_RETURN_IF_ERROR(ToStatus(cudaStreamIsCapturing(stream, &capture), "checking the stream"));
  if (capture == cudaStreamCaptureStatusNone) return absl::OkStatus();
  return absl::FailedPreconditionError("the stream is being captured into a CUDA graph");
}

}  // namespace

// Arrays with an entry for each slot.
struct InPlaceReducer::Memory {
  PinnedMemory pinned;
  DeviceMemory device;
  size_t slots;

  Segment* host_segments() const { return reinterpret_cast<Segment*>(pinned.get()); }
  Tally* host_results() const { return reinterpret_cast<Tally*>(host_segments() + slots); }
  Segment* segments() const { return reinterpret_cast<Segment*>(device.get()); }
  Tally* results() const { return reinterpret_cast<Tally*>(segments() + slots); }
  Tally* tile_tallies() const { return results() + slots; }
};

size_t InPlaceReducer::DeviceBytes(size_t slots) {
  return slots * (sizeof(Segment) + 2 * sizeof(Tally));
}
size_t InPlaceReducer::PinnedBytes(size_t slots) {
  return slots * (sizeof(Segment) + sizeof(Tally));
}

absl::StatusOr<std::unique_ptr<InPlaceReducer>> InPlaceReducer::Create(int device, size_t slots) {
  HP_ASSIGN_OR_RETURN(const Context context, Context::Open(device));
  const DeviceScope scope(context);
  HP_RETURN_IF_ERROR(scope.status());
  HP_RETURN_IF_ERROR(ToStatus(LoadKernels(), "loading the kernels"));
  auto memory = std::make_unique<Memory>();
  memory->slots = slots;
  HP_ASSIGN_OR_RETURN(memory->pinned, PinnedMemory::Allocate(PinnedBytes(slots)));
  HP_ASSIGN_OR_RETURN(memory->device, AllocateOnDevice(DeviceBytes(slots)));
  return std::unique_ptr<InPlaceReducer>(new InPlaceReducer(context, std::move(memory)));
}

InPlaceReducer::InPlaceReducer(Context context, std::unique_ptr<Memory> memory)
    : context_(context), memory_(std::move(memory)) {}

InPlaceReducer::~InPlaceReducer() {
  const DeviceScope scope(context_);
  for (const Pending& pending : pending_) {
    static_cast<void>(cudaEventSynchronize(pending.done.get()));
  }
  pending_.clear();
  spare_events_.clear();
  memory_.reset();
}

absl::StatusOr<InPlaceReducer::Ticket> InPlaceReducer::Enqueue(
    std::span<const DeviceTensor> tensors, cudaStream_t stream) {
  if (tensors.empty()) return absl::InvalidArgumentError("there are no tensors to reduce");
  size_t slots = 0;
  for (const DeviceTensor& tensor : tensors) {
    HP_RETURN_IF_ERROR(Validate(tensor));
    slots += TileCount(tensor.bytes);
  }
  const DeviceScope scope(context_);
  HP_RETURN_IF_ERROR(scope.status());
  HP_RETURN_IF_ERROR(RefuseCapture(stream));

  const std::scoped_lock lock(mutex_);
  HP_RETURN_IF_ERROR(failure_);
  const std::optional<size_t> first_slot = FindFreeSlots(slots);
  if (!first_slot) {
    return absl::ResourceExhaustedError(
        absl::StrCat("these tensors need ", slots, " of the reducer's ", memory_->slots,
                     " slots; collect earlier tickets, or create it with more"));
  }
  if (spare_events_.empty()) {
    HP_ASSIGN_OR_RETURN(Event event, CreateEvent());
    spare_events_.push_back(std::move(event));
  }
  const Pending& pending = pending_.emplace_back(
      Pending{*first_slot, slots, tensors.size(), std::move(spare_events_.back())});
  spare_events_.pop_back();

  // Even after a failure, the event marks the end of whatever did reach the stream.
  failure_ = Issue(pending, tensors, stream);
  failure_.Update(ToStatus(cudaEventRecord(pending.done.get(), stream), "recording an event"));
  HP_RETURN_IF_ERROR(failure_);
  return Ticket{oldest_ticket_ + pending_.size() - 1};
}

absl::Status InPlaceReducer::Issue(const Pending& pending, std::span<const DeviceTensor> tensors,
                                   cudaStream_t stream) {
  const size_t first = pending.first_slot;
  Segment* segments = memory_->host_segments() + first;
  uint32_t tiles = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    segments[i] = {static_cast<const std::byte*>(tensors[i].data), tensors[i].bytes, tiles,
                   tensors[i].dtype};
    tiles += TileCount(tensors[i].bytes);
  }
  const Batch batch{.segments = memory_->segments() + first,
                    .segment_count = static_cast<uint32_t>(tensors.size()),
                    .tile_count = tiles,
                    .tile_tallies = memory_->tile_tallies() + first,
                    .segment_tallies = memory_->results() + first};
  HP_RETURN_IF_ERROR(
      ToStatus(cudaMemcpyAsync(memory_->segments() + first, segments,
                               tensors.size() * sizeof(Segment), cudaMemcpyHostToDevice, stream),
               "copying the list of tensors"));
  HP_RETURN_IF_ERROR(ToStatus(Launch(batch, stream), "launching the kernel"));
  return ToStatus(cudaMemcpyAsync(memory_->host_results() + first, batch.segment_tallies,
                                  tensors.size() * sizeof(Tally), cudaMemcpyDeviceToHost, stream),
                  "copying the pills");
}

bool InPlaceReducer::IsReady(Ticket ticket) {
  const DeviceScope scope(context_);
  const std::scoped_lock lock(mutex_);
  const Pending* pending = Find(ticket);
  return !scope.status().ok() || pending == nullptr ||
         cudaEventQuery(pending->done.get()) != cudaErrorNotReady;
}

absl::StatusOr<std::vector<Tally>> InPlaceReducer::Collect(Ticket ticket) {
  const DeviceScope scope(context_);
  HP_RETURN_IF_ERROR(scope.status());
  std::unique_lock lock(mutex_);
  Pending* pending = Find(ticket);  // Stays in place until it is marked as collected.
  if (pending == nullptr) return absl::InvalidArgumentError("the ticket was already collected");
  lock.unlock();

  HP_RETURN_IF_ERROR(ToStatus(cudaEventSynchronize(pending->done.get()), "waiting for the pills"));
  const Tally* results = memory_->host_results() + pending->first_slot;
  std::vector<Tally> tallies(results, results + pending->tensors);

  lock.lock();
  pending->collected = true;
  while (!pending_.empty() && pending_.front().collected) {
    spare_events_.push_back(std::move(pending_.front().done));
    pending_.pop_front();
    ++oldest_ticket_;
  }
  return tallies;
}

std::optional<size_t> InPlaceReducer::FindFreeSlots(size_t count) const {
  if (pending_.empty()) return count <= memory_->slots ? std::optional<size_t>(0) : std::nullopt;
  const size_t oldest = pending_.front().first_slot;
  const size_t end = pending_.back().first_slot + pending_.back().slots;
  const bool wrapped = end <= oldest;
  if (end + count <= (wrapped ? oldest : memory_->slots)) return end;
  if (!wrapped && count <= oldest) return 0;
  return std::nullopt;
}

InPlaceReducer::Pending* InPlaceReducer::Find(Ticket ticket) {
  const uint64_t index = static_cast<uint64_t>(ticket) - oldest_ticket_;
  return index < pending_.size() && !pending_[index].collected ? &pending_[index] : nullptr;
}

}  // namespace healthpill::cuda
