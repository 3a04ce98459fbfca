// Whatever goes wrong with a GPU, no pill is lost or wrong.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "kernels/engine.h"
#include "kernels/pipeline.h"
#include "kernels/samples.h"
#include "tests/emulator/emulator.h"
#include "tests/kernels/feed.h"

namespace healthpill {
namespace {

using std::chrono_literals::operator""h;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr MemoryBudget kBudget{Card::kSmallestBudget, Card::kSmallestBudget};

Case Tensor(uint64_t seed) {
  return {"masked", DType::kFloat32, MakeSample(DType::kFloat32, Pattern::kMasked, 300, seed)};
}

class GpuFaultTest : public testing::Test {
 protected:
  GpuFaultTest() { emulator::Reset(); }

  absl::StatusOr<std::unique_ptr<Engine>> Create(Device device, std::vector<int> gpus) {
    warnings_.clear();
    return Engine::Create(
        {.device = device,
         .gpus = std::move(gpus),
         .budget = kBudget,
         .gpu_min_bytes = 0,
         .batch_delay = 1h,
         .warn = [this](const std::string& warning) { warnings_.push_back(warning); }});
  }

  std::vector<std::string> warnings_;
};

TEST_F(GpuFaultTest, WithoutADriverAutoTakesTheCpuAndCudaFails) {
  emulator::Reset({.has_driver = false});
  const auto engine = Create(Device::kAuto, {0}).value();
  EXPECT_THAT(engine->description(),
              AllOf(testing::StartsWith("CPU"), HasSubstr("no NVIDIA driver")));
  ExpectRightPills(*engine, {Tensor(1)}, 1000);
  EXPECT_THAT(Create(Device::kCuda, {0}).status().ToString(), HasSubstr("no NVIDIA driver"));
}

TEST_F(GpuFaultTest, ACardThatMiscalculatesIsLeftOut) {
  emulator::Reset({.miscalculating_device = 0});
  const auto engine = Create(Device::kCuda, {0, 1}).value();
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("GPU 0 is left out (it disagrees with the CPU")));
  EXPECT_THAT(engine->description(), testing::StartsWith("GPU 1 (emulated) for"));
  ExpectRightPills(*engine, {Tensor(1)}, 1000);
  EXPECT_THAT(Create(Device::kCuda, {0}).status().ToString(), HasSubstr("disagrees with the CPU"));
}

TEST_F(GpuFaultTest, ACardThatDoesNotExistIsNamed) {
  EXPECT_THAT(Create(Device::kCuda, {7}).status().ToString(),
              AllOf(HasSubstr("GPU 7"), HasSubstr("numbered 0 to 2")));
}

TEST_F(GpuFaultTest, TheOtherCardsCarryOnWhenOneIsRetired) {
  const auto engine = Create(Device::kCuda, {0, 1}).value();
  emulator::InjectFault(3, emulator::Fault::kSticky);
  for (uint64_t seed = 0; seed < 3; ++seed) ExpectRightPills(*engine, {Tensor(seed)}, 1 << 30);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("GPU 0 (emulated) is retired")));
  EXPECT_THAT(engine->BytesReducedOnGpus(), ElementsAre(0, 2 * 1200));
}

TEST_F(GpuFaultTest, AnErrorAtAnyCallOfTheStartLeavesAnEngineThatWorks) {
  int left_out = 0;
  for (int64_t call = 1;; ++call) {
    emulator::Reset();
    emulator::InjectFault(call, emulator::Fault::kSticky);
    const auto engine = Create(Device::kAuto, {0}).value();
    if (emulator::CurrentUsage().faults == 0) break;
    ExpectRightPills(*engine, {Tensor(1)}, 1000);
    EXPECT_THAT(warnings_, testing::SizeIs(1)) << "call " << call;
    left_out += engine->description().starts_with("CPU") ? 1 : 0;
  }
  EXPECT_GT(left_out, 30);
}

class EveryCallFailsTest : public GpuFaultTest,
                           public testing::WithParamInterface<std::tuple<emulator::Fault, bool>> {
 protected:
  // Runs `scenario` with a fault at its first call, then its second, and so on until it has too
  // few.
  static void ForEachCall(const std::function<void()>& scenario) {
    const auto [fault, eager] = GetParam();
    int64_t call = 0;
    do {
      SCOPED_TRACE(++call);
      emulator::Reset({.eager = eager});
      emulator::InjectFault(call, fault);
      scenario();
      ASSERT_EQ(emulator::CurrentUsage().live_resources, 0);
    } while (emulator::CurrentUsage().faults == 1 && !HasFailure());
    EXPECT_GT(call, 50);
  }
};

INSTANTIATE_TEST_SUITE_P(Cuda, EveryCallFailsTest,
                         testing::Combine(testing::Values(emulator::Fault::kOutOfMemory,
                                                          emulator::Fault::kSticky),
                                          testing::Bool()),
                         [](const auto& kind) {
                           const bool sticky = std::get<0>(kind.param) == emulator::Fault::kSticky;
                           return std::string(sticky ? "Sticky" : "OutOfMemory") +
                                  (std::get<1>(kind.param) ? "Eager" : "Lazy");
                         });

// A bare pipeline, since emulating the known answers anew for each call would take minutes.
TEST_P(EveryCallFailsTest, NoPillIsLostFromOpeningACardToClosingIt) {
  int retirements = 0;
  ForEachCall([&] {
    absl::StatusOr<std::unique_ptr<Card>> card = Card::Open(0, kBudget);
    if (!card.ok()) return;
    std::atomic<int> warnings = 0;
    std::atomic<int> accepted = 0;
    std::atomic<int> delivered = 0;
    {
      Pipeline pipeline(*std::move(card), 1h, [&](const std::string&) { ++warnings; });
      std::vector<std::jthread> producers;
      for (uint64_t producer = 0; producer < 3; ++producer) {
        producers.emplace_back([&, producer] {
          for (uint64_t round = 0; round < 2; ++round) {
            const Case tensor = Tensor(producer * 2 + round);
            SliceReader bytes{Slice(tensor.bytes)};
            pipeline.Submit(tensor.dtype, bytes, [&, tensor](const Tally& tally) {
              EXPECT_TRUE(MatchesReference(tensor, ToPill(tally)));
              ++delivered;
            });
            EXPECT_TRUE(bytes.empty() || !pipeline.load().has_value());
            accepted += bytes.empty() ? 1 : 0;
            pipeline.Flush();
          }
        });
      }
    }
    EXPECT_EQ(delivered, accepted);
    EXPECT_LE(warnings, 1);
    retirements += warnings;
  });
  EXPECT_GT(retirements, 10);
}

}  // namespace
}  // namespace healthpill
