// Runs on the emulator and, from the GPU bundle, on a real card.
#include "kernels/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include "kernels/samples.h"
#include "tests/kernels/feed.h"

namespace healthpill {
namespace {

using std::chrono_literals::operator""h;
using std::chrono_literals::operator""ms;
using testing::ElementsAre;

EngineOptions SmallGpu() {
  return {.device = Device::kCuda,
          .budget = {Card::kSmallestBudget, Card::kSmallestBudget},
          .gpu_min_bytes = 1000,
          .batch_delay = 1h,
          .warn = [](const std::string& warning) { ADD_FAILURE() << warning; }};
}

Case OfBytes(size_t bytes) {
  return {"masked", DType::kFloat32, MakeSample(DType::kFloat32, Pattern::kMasked, bytes / 4)};
}

TEST(CudaEngineTest, ChunksAndSlicesMayCutValuesAnywhere) {
  const auto engine = Engine::Create(SmallGpu()).value();
  ExpectRightPills(*engine, DTypeCases(), 60'000);
  EXPECT_GT(engine->BytesReducedOnGpus()[0], 1'000'000);
}

TEST(CudaEngineTest, TensorsLargerThanThePoolStreamThroughItFromSeveralThreads) {
  const auto engine = Engine::Create(SmallGpu()).value();
  std::vector<std::jthread> producers;
  for (unsigned seed = 0; seed < 3; ++seed) {
    producers.emplace_back(
        [&, seed] { ExpectRightPills(*engine, {OfBytes(3'000'000)}, 1'000'000, seed); });
  }
}

TEST(CudaEngineTest, OnlyLargePayloadsGoToTheGpu) {
  const auto engine = Engine::Create(SmallGpu()).value();
  EXPECT_TRUE(MatchesReference(OfBytes(996), Feed(*engine, OfBytes(996)).get()));
  std::future<Pill> large = Feed(*engine, OfBytes(1000));
  EXPECT_EQ(large.wait_for(20ms), std::future_status::timeout);
  engine->Flush();
  EXPECT_TRUE(MatchesReference(OfBytes(1000), large.get()));
  EXPECT_THAT(engine->BytesReducedOnGpus(), ElementsAre(1000));
}

TEST(CudaEngineTest, ABatchLeavesAfterTheDelay) {
  EngineOptions options = SmallGpu();
  options.batch_delay = 5ms;
  const auto engine = Engine::Create(options).value();
  EXPECT_TRUE(MatchesReference(OfBytes(4000), Feed(*engine, OfBytes(4000)).get()));
}

TEST(CudaEngineTest, ABatchLeavesWhenItIsFull) {
  const auto engine = Engine::Create(SmallGpu()).value();
  std::future<Pill> first = Feed(*engine, OfBytes(4000));
  Feed(*engine, OfBytes(Card::kSmallestBudget / Card::kBuffers));
  EXPECT_TRUE(MatchesReference(OfBytes(4000), first.get()));
}

TEST(CudaEngineTest, DeliversWhatItOwesWhenDestroyed) {
  std::future<Pill> pill = Feed(*Engine::Create(SmallGpu()).value(), OfBytes(4000));
  EXPECT_TRUE(MatchesReference(OfBytes(4000), pill.get()));
}

}  // namespace
}  // namespace healthpill
