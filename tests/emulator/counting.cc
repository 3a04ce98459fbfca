#include "tests/emulator/counting.h"

#include <atomic>
#include <span>

#include "kernels/cuda/launch.h"
#include "tests/emulator/machine.h"

namespace healthpill::emulator {
namespace {

bool IsOpen(const cuda::Batch& batch, cuda::Assignment current) {
  bool is_open = batch.sentinel_ranges == 0 || current.opens_gates;
  for (const cuda::SentinelRange range : std::span(batch.sentinels).first(batch.sentinel_ranges)) {
    for (uint32_t i = 0; i < range.count; ++i) is_open |= batch.HasTripped(current, range, i);
  }
  return is_open;
}

// Ones, and as many minus ones, or zeros in a type that may have no sign.
Tally MadeUpTally(const cuda::DeviceTensor& tensor) {
  const uint64_t count = tensor.bytes / ValueBytes(tensor.dtype);
  const uint64_t lows = count / 2;
  const double low = IsFloating(tensor.dtype) ? -1 : 0;
  Tally tally = Tally::Empty();
  if (count == 0) return tally;
  (low < 0 ? tally.negative : tally.zero) = lows;
  tally.positive = count - lows;
  tally.min = lows > 0 ? low : 1;
  tally.max = 1;
  const double sum = static_cast<double>(lows) * (low - 1);
  tally.SetMoments({1, 0}, sum, sum * (low - 1));
  return tally;
}

void Deliver(cuda::Result& result, cuda::Arrival arrival) {
  std::atomic_ref(result.arrival).store(arrival, std::memory_order_release);
}

}  // namespace

void CountOnly(bool on) {
  CatchUp();  // What was queued before runs as it was meant to.
  const std::scoped_lock lock(machine.mutex);
  machine.counts_only = on;
}

bool CountAndStandIn(const cuda::Batch& batch) {
  const cuda::Assignment current = batch.CurrentAssignment();
  const bool is_announced = current.generation == batch.assignment.generation;
  const bool reads = is_announced && IsOpen(batch, current);
  for (uint32_t i = 0; reads && i < batch.tensor_count; ++i) {
    machine.usage.bytes_read += static_cast<int64_t>(batch.tensors[i].bytes);
  }
  if (!machine.counts_only || WasUploadedTo(batch.tensors[0].data)) return false;
  if (!is_announced) return true;

  for (uint32_t i = 0; i < batch.tensor_count; ++i) {
    const Tally tally = MadeUpTally(batch.tensors[i]);
    batch.TripOf(current, i) = reads ? batch.tensors[i].TripBy(tally) : cuda::Trip::kNone;
    if (!reads) continue;
    cuda::Result& result = batch.ResultOf(current, i);
    result.tally = tally;
    result.bad_rows = {};
    Deliver(result, cuda::Arrival::kRead);
  }
  if (!reads) Deliver(batch.ResultOf(current, batch.tensor_count - 1), cuda::Arrival::kSkipped);
  return true;
}

}  // namespace healthpill::emulator
