#include "bench/kernel_bench.h"

#include <algorithm>
#include <array>
#include <vector>

namespace healthpill::bench {

// Copies of one piece, which is a whole causal mask, and too long for a branch predictor to learn.
Slice Sample(DType dtype, Pattern pattern) {
  static std::vector<std::byte> bytes(kSampleBytes);
  const std::vector<std::byte> piece = MakeSample(dtype, pattern, size_t{1} << 20);
  for (size_t at = 0; at < bytes.size(); at += piece.size()) {
    std::copy(piece.begin(), piece.end(), &bytes[at]);
  }
  return bytes;
}

std::string RowName(const std::string& work, DType dtype, Pattern pattern) {
  constexpr std::array kSuffixes = {"", "/masked", "/all_nan", "/any_bits"};
  return work + "/" + std::string(Name(dtype)) + kSuffixes.at(static_cast<size_t>(pattern));
}

void ReportRates(benchmark::State& state, DType dtype, size_t bytes) {
  state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(bytes));
  state.SetItemsProcessed(state.iterations() * static_cast<int64_t>(bytes / ValueBytes(dtype)));
}

}  // namespace healthpill::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  healthpill::bench::RegisterCpuBenchmarks();
#ifdef HEALTHPILL_WITH_CUDA
  healthpill::bench::RegisterGpuBenchmarks();
#endif
  benchmark::RunSpecifiedBenchmarks();
}
