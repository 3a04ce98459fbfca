#include "kernels/engine.h"

#include <gtest/gtest.h>

#include "tests/kernels/feed.h"

namespace healthpill {
namespace {

TEST(CpuEngineTest, ChunksAndSlicesMayCutValuesAnywhere) {
  const auto engine = *Engine::Create({.device = Device::kCpu});
  ExpectRightPills(*engine, DTypeCases(), 5000);
  ExpectRightPills(*engine, HardCases(10'000), 5000);
  ExpectRightPills(*engine, HardCases(100), 3);
}

}  // namespace
}  // namespace healthpill
