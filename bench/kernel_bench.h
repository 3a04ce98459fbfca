// What the kernel benchmarks share.
#pragma once

#include <benchmark/benchmark.h>

#include <string>

#include "kernels/dtype.h"
#include "kernels/samples.h"
#include "kernels/slice_reader.h"

namespace healthpill::bench {

inline constexpr size_t kSampleBytes = size_t{256} << 20;

// Valid until the next call.
Slice Sample(DType dtype, Pattern pattern);

// Such as "cpu/float32/masked".
std::string RowName(const std::string& work, DType dtype, Pattern pattern);

void ReportRates(benchmark::State& state, DType dtype, size_t bytes);

// Its type has moved between versions of the library.
void Configure(auto* benchmark) { benchmark->UseRealTime()->Unit(benchmark::kMillisecond); }

void RegisterCpuBenchmarks();
void RegisterGpuBenchmarks();

}  // namespace healthpill::bench
