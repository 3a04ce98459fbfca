#include "kernels/cuda/in_place.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"

namespace healthpill::cuda {
namespace {

using Clock = std::chrono::steady_clock;

// A waiting thread sleeps for the first, and twice as long each time up to the second.
constexpr std::chrono::microseconds kShortestSleep(10);
constexpr std::chrono::microseconds kLongestSleep(500);
// IsReady asks the driver about the device's health no more often than this.
constexpr std::chrono::milliseconds kProbeInterval(20);

// What a Batch's numbers have room for.
constexpr size_t kMostSlots = size_t{1} << 28;
constexpr size_t kMostStreams = 256;

// Where the parts of a Workspace lie in device memory. A small reducer has small parts.
struct DeviceLayout {
  DeviceLayout(size_t slots, size_t streams)
      : shares_in_a_scratch(
            std::clamp(slots, kMostSharesInATensor, kMostTensorsInALaunch * kMostSharesInATensor)),
        mailbox_count(std::min<size_t>(slots, 4096)),
        mailboxes(streams * shares_in_a_scratch * sizeof(Tally)),
        counters(mailboxes + mailbox_count * sizeof(Mailbox)),
        trips(counters + streams * Workspace::kCountersInAScratch * sizeof(uint32_t)),
        end(trips + 2 * slots * sizeof(Trip)) {}

  size_t shares_in_a_scratch;
  size_t mailbox_count;
  // Offsets. The shares' tallies come first.
  size_t mailboxes;
  size_t counters;
  size_t trips;
  size_t end;
};

// Puts as many of the tensors into the batch as fit.
void Fill(Batch& batch, std::span<const DeviceTensor> tensors) {
  batch.tensor_count = 0;
  batch.first_shares[0] = 0;
  for (const DeviceTensor& tensor : tensors.first(std::min(tensors.size(), batch.tensors.size()))) {
    const uint32_t shares = batch.shares() + ShareCount(tensor.bytes);
    if (shares > batch.workspace.shares_in_a_scratch) break;
    batch.tensors[batch.tensor_count] = tensor;
    batch.first_shares[++batch.tensor_count] = shares;
  }
}

}  // namespace

struct InPlaceReducer::Memory {
  size_t streams;
  DeviceLayout layout;
  PinnedMemory results;
  std::byte* results_on_device;
  DeviceMemory on_device;
  Stream idle_stream;
  uint32_t slots;

  // Of the nth tensor that was ever enqueued.
  Result& ResultOf(uint64_t nth) const {
    return reinterpret_cast<Result*>(results.get())[nth % slots];
  }

  Workspace ToWorkspace() const {
    return {.results = reinterpret_cast<Result*>(results_on_device),
            .trips = reinterpret_cast<Trip*>(on_device.get() + layout.trips),
            .counters = reinterpret_cast<uint32_t*>(on_device.get() + layout.counters),
            .share_tallies = reinterpret_cast<Tally*>(on_device.get()),
            .slots = slots,
            .shares_in_a_scratch = static_cast<uint32_t>(layout.shares_in_a_scratch)};
  }
};

size_t InPlaceReducer::DeviceBytes(size_t slots, size_t streams) {
  return DeviceLayout(slots, streams).end;
}

size_t InPlaceReducer::PinnedBytes(size_t slots) { return slots * sizeof(Result); }

absl::StatusOr<std::unique_ptr<InPlaceReducer>> InPlaceReducer::Create(int device, size_t slots,
                                                                       size_t streams) {
  if (slots == 0 || slots > kMostSlots || streams == 0 || streams > kMostStreams) {
    return absl::InvalidArgumentError(absl::StrCat("a reducer has 1 to ", kMostSlots,
                                                   " slots, and 1 to ", kMostStreams, " streams"));
  }
  HP_ASSIGN_OR_RETURN(const Context context, Context::Open(device));
  const DeviceScope scope(context);
  HP_RETURN_IF_ERROR(scope.status());
  HP_RETURN_IF_ERROR(ToStatus(LoadKernels(), "loading the kernels"));
  const DeviceLayout layout(slots, streams);
  auto memory = std::make_unique<Memory>(
      Memory{.streams = streams, .layout = layout, .slots = static_cast<uint32_t>(slots)});
  HP_ASSIGN_OR_RETURN(memory->results, PinnedMemory::Allocate(PinnedBytes(slots)));
  HP_ASSIGN_OR_RETURN(memory->results_on_device, memory->results.OnDevice());
  HP_ASSIGN_OR_RETURN(memory->on_device, AllocateOnDevice(layout.end));
  HP_ASSIGN_OR_RETURN(memory->idle_stream, CreateStream());

  cudaStream_t stream = memory->idle_stream.get();
  HP_RETURN_IF_ERROR(ToStatus(cudaMemsetAsync(memory->on_device.get() + layout.mailboxes, 0,
                                              layout.end - layout.mailboxes, stream),
                              "clearing the scratch memory"));
  HP_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream), "clearing the scratch memory"));
  return std::unique_ptr<InPlaceReducer>(new InPlaceReducer(context, std::move(memory)));
}

InPlaceReducer::InPlaceReducer(Context context, std::unique_ptr<Memory> memory)
    : context_(context), memory_(std::move(memory)), workspace_(memory_->ToWorkspace()) {
  const DeviceLayout& layout = memory_->layout;
  auto* mailboxes = reinterpret_cast<Mailbox*>(memory_->on_device.get() + layout.mailboxes);
  for (size_t i = 0; i < layout.mailbox_count; ++i) free_mailboxes_.push_back({mailboxes + i});
}

InPlaceReducer::~InPlaceReducer() {
  for (const Pending& pending : pending_) {
    if (!pending.collected) Await(pending).IgnoreError();
  }
  const DeviceScope scope(context_);
  memory_.reset();
}

absl::StatusOr<Ticket> InPlaceReducer::Enqueue(std::span<const DeviceTensor> tensors,
                                               cudaStream_t stream, std::span<const Ticket> gate) {
  HP_RETURN_IF_ERROR(ValidateAll(tensors));
  const LaunchScope scope(context_);
  HP_RETURN_IF_ERROR(scope.status());
  HP_RETURN_IF_ERROR(RefuseCapture(stream));

  std::unique_lock lock(mutex_);
  HP_RETURN_IF_ERROR(CheckRoomFor(tensors.size()));
  const Ticket ticket{enqueued_tensors_, static_cast<uint32_t>(tensors.size()),
                      StreamId::Of(stream)};
  HP_ASSIGN_OR_RETURN(const uint8_t scratch, ScratchFor({ticket.stream, 0}));
  pending_.push_back({ticket.first, ticket.tensors, scratch});
  enqueued_tensors_ += ticket.tensors;
  lock.unlock();

  Batch batch{.assignment = {.place = PlaceOf(ticket.first), .scratch = scratch}};
  uint32_t launched = 0;
  absl::Status status = LaunchAll(batch, ticket, tensors, gate, launched);
  if (status.ok()) return ticket;
  lock.lock();
  Find(ticket)->tensors = launched;  // The destructor waits for these.
  launch_error_.Update(status);
  return status;
}

absl::StatusOr<bool> InPlaceReducer::IsCapturing(cudaStream_t stream) const {
  const LaunchScope scope(context_);
  HP_RETURN_IF_ERROR(scope.status());
  return cuda::IsCapturing(stream);
}

absl::Status InPlaceReducer::ValidateAll(std::span<const DeviceTensor> tensors) {
  if (tensors.empty()) return absl::InvalidArgumentError("there are no tensors to reduce");
  for (const DeviceTensor& tensor : tensors) HP_RETURN_IF_ERROR(Validate(tensor));
  return absl::OkStatus();
}

uint16_t InPlaceReducer::ListSentinels(std::span<const Ticket> gate, const Ticket& gated,
                                       Sentinels& sentinels) const {
  uint16_t ranges = 0;
  for (const Ticket& sentinel : gate) {
    if (sentinel.stream != gated.stream || sentinel.first + sentinel.tensors > gated.first) {
      return 0;
    }
    const uint64_t distance = gated.first - sentinel.first;
    // The ticket's later launches are further away still.
    if (distance > workspace_.slots || !std::in_range<uint16_t>(distance + gated.tensors)) {
      return 0;
    }
    SentinelRange* last = ranges > 0 ? &sentinels[ranges - 1] : nullptr;
    if (last != nullptr && distance + last->count == last->distance) {
      last->count += sentinel.tensors;
    } else if (ranges == kMostSentinelRanges) {
      return 0;
    } else {
      sentinels[ranges++] = {static_cast<uint16_t>(distance),
                             static_cast<uint16_t>(sentinel.tensors)};
    }
  }
  return ranges;
}

absl::Status InPlaceReducer::LaunchAll(Batch& batch, const Ticket& ticket,
                                       std::span<const DeviceTensor> tensors,
                                       std::span<const Ticket> gate, uint32_t& launched) const {
  batch.workspace = workspace_;
  batch.sentinel_ranges = ListSentinels(gate, ticket, batch.sentinels);
  while (launched < tensors.size()) {
    Fill(batch, tensors.subspan(launched));
    HP_RETURN_IF_ERROR(ToStatus(Launch(batch, ticket.stream.handle), "launching the kernel"));
    launched += batch.tensor_count;
    batch.offset += batch.tensor_count;
    for (SentinelRange& range : std::span(batch.sentinels).first(batch.sentinel_ranges)) {
      range.distance += batch.tensor_count;
    }
  }
  return absl::OkStatus();
}

absl::Status InPlaceReducer::CheckRoomFor(uint64_t tensors) const {
  HP_RETURN_IF_ERROR(device_error_);
  HP_RETURN_IF_ERROR(launch_error_);
  if (enqueued_tensors_ - FirstUncollected() + tensors <= workspace_.slots) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("these tensors need ", tensors, " of the reducer's ", workspace_.slots,
                   " slots; collect earlier tickets, or create it with more"));
}

absl::StatusOr<uint8_t> InPlaceReducer::ScratchFor(const ScratchUser& user) {
  if (const auto own = std::ranges::find(scratch_users_, user); own != scratch_users_.end()) {
    return own - scratch_users_.begin();
  }
  if (scratch_users_.size() < memory_->streams) {
    scratch_users_.push_back(user);
    return scratch_users_.size() - 1;
  }
  for (size_t scratch = 0; scratch < scratch_users_.size(); ++scratch) {
    // An earlier branch of the same replay has its scratch, though nothing is pending on it yet.
    const ScratchUser& last = scratch_users_[scratch];
    if (last.stream == user.stream && last.branch < user.branch) continue;
    const bool is_idle = std::ranges::all_of(pending_, [&](const Pending& pending) {
      return pending.scratch != scratch || IsOver(pending);
    });
    if (is_idle) {
      scratch_users_[scratch] = user;
      return scratch;
    }
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("launches are under way on ", memory_->streams,
                   " other streams; wait for one, or create the reducer with more"));
}

absl::StatusOr<InPlaceReducer::MailboxLease> InPlaceReducer::LeaseMailbox() {
  const auto idle = std::ranges::find_if(free_mailboxes_, [&](const MailboxLease& lease) {
    // A generation is never given out twice, since its graph may still exist.
    return lease.used_until <= FirstUncollected() &&
           lease.generation < std::numeric_limits<uint16_t>::max();
  });
  if (idle == free_mailboxes_.end()) {
    return absl::ResourceExhaustedError("too many CUDA graphs have pills; destroy some");
  }
  MailboxLease lease = *idle;
  free_mailboxes_.erase(idle);
  ++lease.generation;
  return lease;
}

uint64_t InPlaceReducer::FirstUncollected() const {
  return pending_.empty() ? enqueued_tensors_ : pending_.front().first;
}

bool InPlaceReducer::IsReady(const Ticket& ticket) {
  std::unique_lock lock(mutex_);
  const Pending* found = Find(ticket);
  if (found == nullptr || !device_error_.ok() || HasArrived(*found)) return true;
  if (Clock::now() < next_probe_) return false;
  next_probe_ = Clock::now() + kProbeInterval;
  const Pending pending = *found;
  lock.unlock();
  return !Probe(pending).ok() || HasArrived(pending);
}

absl::StatusOr<Findings> InPlaceReducer::Collect(const Ticket& ticket) {
  std::unique_lock lock(mutex_);
  Pending* pending = Find(ticket);  // Stays in place until it is freed.
  if (pending == nullptr) return absl::InvalidArgumentError("the ticket was already collected");
  lock.unlock();

  const absl::Status status = Await(*pending);
  Findings findings;
  if (status.ok() && ArrivalOf(pending->first) == Arrival::kRead) {
    findings.tallies.reserve(pending->tensors);
    findings.bad_rows.reserve(pending->tensors);
    for (uint64_t nth = pending->first; nth < pending->first + pending->tensors; ++nth) {
      findings.tallies.push_back(memory_->ResultOf(nth).tally);
      findings.bad_rows.push_back(memory_->ResultOf(nth).bad_rows);
    }
  }

  lock.lock();
  // After any other error, the device may yet write to the slots.
  if (status.ok() || absl::IsAborted(status)) Free(*pending);
  HP_RETURN_IF_ERROR(status);
  return findings;
}

void InPlaceReducer::Free(Pending& pending) {
  for (uint64_t nth = pending.first; nth < pending.first + pending.tensors; ++nth) {
    std::atomic_ref(memory_->ResultOf(nth).arrival)
        .store(Arrival::kAwaited, std::memory_order_relaxed);
  }
  pending.collected = true;
  while (!pending_.empty() && pending_.front().collected) pending_.pop_front();
}

Arrival InPlaceReducer::ArrivalOf(uint64_t nth) const {
  return std::atomic_ref(memory_->ResultOf(nth).arrival).load(std::memory_order_acquire);
}

// The launches of a ticket have one gate and run in order, so if the last was skipped, all were.
bool InPlaceReducer::HasArrived(const Pending& pending) const {
  for (uint64_t nth = pending.first + pending.tensors; nth-- > pending.first;) {
    const Arrival arrival = ArrivalOf(nth);
    if (arrival != Arrival::kRead) return arrival == Arrival::kSkipped;
  }
  return true;
}

// The replays of a graph run in order too, so one that a later one has overtaken will never come.
bool InPlaceReducer::WasNeverLaunched(const Pending& pending) const {
  const auto overtakes = [&](const Pending& other) {
    return other.captured_call == pending.captured_call && other.first > pending.first &&
           IsOver(other);
  };
  return pending.captured_call != 0 && std::ranges::any_of(pending_, overtakes) &&
         !HasArrived(pending);
}

absl::Status InPlaceReducer::Await(const Pending& pending) {
  for (auto sleep = kShortestSleep; !HasArrived(pending);
       sleep = std::min(2 * sleep, kLongestSleep)) {
    const absl::Status health = Probe(pending);
    if (HasArrived(pending)) break;  // Perhaps just before the device failed.
    HP_RETURN_IF_ERROR(health);
    std::this_thread::sleep_for(sleep);
  }
  return absl::OkStatus();
}

// Not on the caller's stream, which may be gone by now, or in a capture that a query would break.
absl::Status InPlaceReducer::Probe(const Pending& pending) {
  const DeviceScope scope(context_);
  absl::Status health = scope.status();
  if (health.ok()) {
    const cudaError_t error = cudaStreamQuery(memory_->idle_stream.get());
    if (error != cudaErrorNotReady) health = ToStatus(error, "waiting for the pills");
  }
  const std::scoped_lock lock(mutex_);
  device_error_.Update(health);
  if (!WasNeverLaunched(pending)) return device_error_;
  next_probe_ = {};  // The replay's other tickets should not each wait for their turn.
  return absl::AbortedError("the replay was never launched");
}

InPlaceReducer::Pending* InPlaceReducer::Find(const Ticket& ticket) {
  const auto found = std::ranges::lower_bound(pending_, ticket.first, {}, &Pending::first);
  const bool exists = found != pending_.end() && found->first == ticket.first;
  return exists && !found->collected ? &*found : nullptr;
}

}  // namespace healthpill::cuda
