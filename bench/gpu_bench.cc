// The CUDA kernel and the pipeline beside their baselines. The rows appear if there is a card.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <future>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

#include "bench/cub_sum.h"
#include "bench/kernel_bench.h"
#include "kernels/cuda/in_place.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine.h"

namespace healthpill::bench {
namespace {

// Long enough that a launch's latency does not count.
constexpr size_t kResidentBytes = 8 * kSampleBytes;
// Launches are queued ahead of the wait, as a trainer would queue them.
constexpr size_t kLaunchesAWait = 8;
// As TensorFlow cuts a tensor.
constexpr size_t kChunkBytes = 4'096'000;

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

cuda::DeviceMemory Upload(Slice sample) {
  cuda::DeviceMemory memory = cuda::AllocateOnDevice(kResidentBytes).value();
  for (size_t at = 0; at < kResidentBytes; at += sample.size()) {
    Check(cudaMemcpy(memory.get() + at, sample.data(), sample.size(), cudaMemcpyHostToDevice));
  }
  Check(cudaDeviceSynchronize());
  return memory;
}

void InPlace(benchmark::State& state, DType dtype, Pattern pattern) {
  const cuda::DeviceMemory memory = Upload(Sample(dtype, pattern));
  const auto reducer = cuda::InPlaceReducer::Create(0).value();
  const std::array tensors = {cuda::DeviceTensor{memory.get(), kResidentBytes, dtype}};
  for ([[maybe_unused]] const auto iteration : state) {
    std::array<cuda::InPlaceReducer::Ticket, kLaunchesAWait> tickets{};
    for (auto& ticket : tickets) ticket = reducer->Enqueue(tensors, nullptr).value();
    Check(cudaStreamSynchronize(nullptr));
    for (const auto ticket : tickets) benchmark::DoNotOptimize(reducer->Collect(ticket).value());
  }
  ReportRates(state, dtype, kLaunchesAWait * kResidentBytes);
}

void CubBaseline(benchmark::State& state, DType dtype) {
  const cuda::DeviceMemory memory = Upload(Sample(dtype, Pattern::kOrdinary));
  const cuda::DeviceMemory scratch = cuda::AllocateOnDevice(kCubScratchBytes).value();
  for ([[maybe_unused]] const auto iteration : state) {
    for (size_t i = 0; i < kLaunchesAWait; ++i) {
      Check(CubSum(dtype, memory.get(), kResidentBytes, scratch.get()));
    }
    Check(cudaStreamSynchronize(nullptr));
  }
  ReportRates(state, dtype, kLaunchesAWait * kResidentBytes);
}

void PinnedCopy(benchmark::State& state) {
  const cuda::PinnedMemory pinned = cuda::PinnedMemory::Allocate(kSampleBytes).value();
  const cuda::DeviceMemory memory = cuda::AllocateOnDevice(kSampleBytes).value();
  for ([[maybe_unused]] const auto iteration : state) {
    Check(
        cudaMemcpyAsync(memory.get(), pinned.get(), kSampleBytes, cudaMemcpyHostToDevice, nullptr));
    Check(cudaStreamSynchronize(nullptr));
  }
  ReportRates(state, DType::kFloat32, kSampleBytes);
}

void Produce(Engine& engine, Slice bytes) {
  Reduction reduction(engine, DType::kFloat32);
  for (SliceReader left(bytes); !left.empty();) {
    reduction.Add(left.Take(std::min(kChunkBytes, left.size())));
  }
  const auto done = std::make_shared<std::promise<void>>();
  std::move(reduction).Finish([done](const Pill&) { done->set_value(); });
  engine.Flush();
  done->get_future().wait();
}

// From ordinary host memory to the pill. One thread's memcpy is slower than PCIe, so it takes
// several.
void Pipeline(benchmark::State& state) {
  const auto retired = [](const std::string& warning) { throw std::runtime_error(warning); };
  const auto engine = Engine::Create({.device = Device::kCuda, .warn = retired}).value();
  const Slice bytes = Sample(DType::kFloat32, Pattern::kOrdinary);
  const auto producers = static_cast<size_t>(state.range(0));
  for ([[maybe_unused]] const auto iteration : state) {
    std::vector<std::jthread> threads(producers);
    for (std::jthread& thread : threads) thread = std::jthread([&] { Produce(*engine, bytes); });
  }
  ReportRates(state, DType::kFloat32, producers * bytes.size());
}

}  // namespace

void RegisterGpuBenchmarks() {
  if (!cuda::CountDevices().ok()) return;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    Configure(benchmark::RegisterBenchmark(RowName("cub_sum", dtype, Pattern::kOrdinary).c_str(),
                                           CubBaseline, dtype));
    for (const Pattern pattern : {Pattern::kOrdinary, Pattern::kMasked}) {
      Configure(benchmark::RegisterBenchmark(RowName("gpu", dtype, pattern).c_str(), InPlace, dtype,
                                             pattern));
    }
  }
  Configure(benchmark::RegisterBenchmark("pinned_copy", PinnedCopy));
  Configure(benchmark::RegisterBenchmark("pipeline", Pipeline)->Arg(1)->Arg(8));
}

}  // namespace healthpill::bench
