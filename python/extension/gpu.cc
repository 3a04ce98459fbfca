#include "python/extension/gpu.h"

#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "kernels/cpu/keep_denormals.h"
#include "kernels/cuda/in_place.h"
#include "kernels/status_macros.h"

namespace healthpill::python {

struct GpuJob {
  cuda::InPlaceReducer* reducer;
  cuda::InPlaceReducer::Ticket ticket;
  uint64_t repeats;
  std::once_flag collected;
  absl::StatusOr<Pill> pill = Pill{};
};

namespace {

struct Gpu {
  absl::StatusOr<std::unique_ptr<cuda::InPlaceReducer>> reducer;
  std::mutex mutex;
  std::deque<std::shared_ptr<GpuJob>> jobs;  // Guarded by mutex. These may still hold slots.
};

// Never destroyed: at exit, CUDA may be gone before we are.
Gpu& GpuNumbered(int device) {
  static auto& mutex = *new std::mutex;
  static auto& gpus = *new std::map<int, Gpu>;
  const std::scoped_lock lock(mutex);
  const auto [gpu, is_new] = gpus.try_emplace(device);
  if (is_new) gpu->second.reducer = cuda::InPlaceReducer::Create(device);
  return gpu->second;
}

absl::StatusOr<Pill> Collect(const GpuJob& job) {
  HP_ASSIGN_OR_RETURN(const std::vector<Tally> tallies, job.reducer->Collect(job.ticket));
  const KeepDenormals keep_denormals;
  Tally whole = Tally::Empty();
  for (const Tally& tally : tallies) whole = Merge(whole, tally);
  return Repeat(ToPill(whole), job.repeats);
}

}  // namespace

absl::StatusOr<std::shared_ptr<GpuJob>> StartOnGpu(const Runs& runs, int device, uintptr_t stream) {
  Gpu& gpu = GpuNumbered(device);
  HP_RETURN_IF_ERROR(gpu.reducer.status());
  std::vector<cuda::DeviceTensor> parts;
  runs.ForEach(
      [&](const std::byte* run) { parts.push_back({run, runs.bytes_in_each(), runs.dtype()}); });

  const std::scoped_lock lock(gpu.mutex);
  // A pill that nobody reads must not keep its slots.
  for (; !gpu.jobs.empty() && IsDone(*gpu.jobs.front()); gpu.jobs.pop_front()) {
    Await(*gpu.jobs.front()).IgnoreError();
  }
  cuda::InPlaceReducer& reducer = **gpu.reducer;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds a stream as a number.
  HP_ASSIGN_OR_RETURN(const auto ticket,
                      reducer.Enqueue(parts, reinterpret_cast<cudaStream_t>(stream)));
  return gpu.jobs.emplace_back(new GpuJob{&reducer, ticket, runs.repeats()});
}

bool IsDone(GpuJob& job) { return job.reducer->IsReady(job.ticket); }

absl::StatusOr<Pill> Await(GpuJob& job) {
  std::call_once(job.collected, [&] { job.pill = Collect(job); });
  return job.pill;
}

}  // namespace healthpill::python
