#include "service/cli/selftest.h"

#include <fmt/ostream.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>
#include <vector>

#include "kernels/cpu/reduce.h"
#include "kernels/engine.h"
#include "kernels/reference.h"
#include "kernels/samples.h"
#include "kernels/status_macros.h"

namespace healthpill::cli {
namespace {

constexpr size_t kCheckedValues = 70'001;
constexpr size_t kTimedBytes = size_t{64} << 20;
constexpr std::array kTimedDTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
constexpr std::string_view kRow = "{:44} {:>8} {:>9} {:>9} {:>9}\n";

Pill Reduce(Engine& engine, DType dtype, Slice bytes) {
  const auto pill = std::make_shared<std::promise<Pill>>();
  Reduction reduction(engine, dtype);
  reduction.Add(SliceReader(bytes));
  std::move(reduction).Finish([pill](const Pill& result) { pill->set_value(result); });
  engine.Flush();
  return pill->get_future().get();
}

absl::Status Check(Engine& engine) {
  for (const DType dtype : NumericDTypes()) {
    for (const Pattern pattern : {Pattern::kMasked, Pattern::kAnyBits}) {
      const std::vector<std::byte> sample = MakeSample(dtype, pattern, kCheckedValues);
      const std::string fault =
          Disagreement(ReferencePill(dtype, sample), Reduce(engine, dtype, sample));
      if (!fault.empty()) {
        return absl::DataLossError(fmt::format("wrong on {}: {}", Name(dtype), fault));
      }
    }
  }
  return absl::OkStatus();
}

// The best of a few runs, from the host's memory to the pill.
std::string Throughput(Engine& engine, DType dtype) {
  const std::vector<std::byte> sample =
      MakeSample(dtype, Pattern::kOrdinary, kTimedBytes / ValueBytes(dtype));
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < 3; ++run) {
    const auto start = std::chrono::steady_clock::now();
    Reduce(engine, dtype, sample);
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
  }
  return fmt::format("{:.1f}", kTimedBytes / best.count() / 1e9);
}

absl::Status Examine(const std::string& name, EngineOptions options, std::ostream& out) {
  // A card that fails is covered for by the CPU, so right pills alone would prove nothing.
  std::string warning;
  options.warn = [&](const std::string& text) { warning = text; };
  std::vector<std::string> speeds;
  {
    HP_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, Engine::Create(options));
    HP_RETURN_IF_ERROR(Check(*engine));
    for (const DType dtype : kTimedDTypes) speeds.push_back(Throughput(*engine, dtype));
  }
  if (!warning.empty()) return absl::InternalError(warning);
  fmt::print(out, kRow, name, "right", speeds[0], speeds[1], speeds[2]);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunSelftest(std::ostream& out) {
  fmt::print(out, kRow, "GB/s from host memory, one thread", "pills", Name(kTimedDTypes[0]),
             Name(kTimedDTypes[1]), Name(kTimedDTypes[2]));
  int failures = 0;
  const auto report = [&](const std::string& name, const absl::Status& status) {
    if (!status.ok()) {
      fmt::print(out, "{:44} {:>8}  {}\n", name, "FAILED", std::string(status.message()));
    }
    failures += status.ok() ? 0 : 1;
  };
  const std::string cpu = fmt::format("CPU ({})", cpu::InstructionSet());
  report(cpu, Examine(cpu, {.device = Device::kCpu}, out));

  const absl::StatusOr<std::vector<std::string>> gpus = Card::Names();
  if (absl::IsNotFound(gpus.status())) {
    fmt::print(out, "No GPU was tested, because {}.\n", std::string(gpus.status().message()));
  } else if (!gpus.ok()) {
    report("GPUs", gpus.status());
  } else {
    for (int index = 0; index < std::ssize(*gpus); ++index) {
      const std::string& name = (*gpus)[index];
      report(name,
             Examine(name, {.device = Device::kCuda, .gpus = {index}, .gpu_min_bytes = 0}, out));
    }
  }
  return failures == 0 ? absl::OkStatus() : absl::InternalError("the self-test failed");
}

}  // namespace healthpill::cli
