// Gated copies. Runs on the emulator and, from the GPU bundle, on a real card.
#include "kernels/cuda/copy_ring.h"

#include <gtest/gtest.h>

#include <array>
#include <string>

#include "tests/kernels/cuda/resident.h"

namespace healthpill::cuda {
namespace {

class CopyRingTest : public testing::Test {
 protected:
  static constexpr size_t kValues = 20'000;

  Piece PieceOf(size_t offset, size_t bytes) const {
    return {static_cast<const std::byte*>(data_.tensor().data) + offset, bytes};
  }

  std::string BytesOf(size_t offset, size_t bytes) const {
    return {reinterpret_cast<const char*>(&values_.bytes[offset]), bytes};
  }

  void CopyAfter(const DeviceTensor& sentinel, uint64_t id, const std::vector<Piece>& pieces) {
    const Ticket ticket = reducer_->Enqueue({&sentinel, 1}, stream_.get()).value();
    EXPECT_TRUE(ring_->Enqueue(id, pieces, stream_.get(), {&ticket, 1}).ok());
  }

  std::optional<CopyRing::Copied> Take() {
    EXPECT_EQ(cudaStreamSynchronize(stream_.get()), cudaSuccess);
    return ring_->Take();
  }

  const Case values_ = Ordinary(kValues);
  Resident data_{values_};
  const Resident good_{Ordinary(9)};
  const Resident bad_{Spoiled(9, {4})};
  const Stream stream_ = CreateStream().value();
  const std::unique_ptr<InPlaceReducer> reducer_ = InPlaceReducer::Create(0, 1024).value();
  const std::unique_ptr<CopyRing> ring_ = CopyRing::Create(*reducer_, 4 * kValues).value();
};

TEST_F(CopyRingTest, CopiesOnlyAfterAnUnusualKind) {
  DeviceTensor leap = good_.tensor();
  leap.leap = 0;
  DeviceTensor usual = bad_.tensor();
  usual.usual = kNan;
  uint64_t id = 0;
  for (const DeviceTensor& sentinel : {good_.tensor(), leap, usual, bad_.tensor()}) {
    CopyAfter(sentinel, ++id, {PieceOf(0, 64)});
  }
  EXPECT_EQ(Take().value().id, 4);
  EXPECT_FALSE(Take());
}

TEST_F(CopyRingTest, GivesTheBytesFromBeforeTheyWereOverwrittenAtAnyAlignment) {
  CopyAfter(bad_.tensor(), 1, {PieceOf(0, 70'001), PieceOf(3, 0), PieceOf(6, 1000)});
  data_.StartUpload(Ordinary(kValues, /*seed=*/2), stream_.get());
  const std::string bytes = Take().value().bytes;
  EXPECT_EQ(bytes.substr(0, 70'001), BytesOf(0, 70'001));
  EXPECT_EQ(bytes.substr(70'016, 1000), BytesOf(6, 1000));
}

TEST_F(CopyRingTest, KeepsTheFirstThatFitAndThenWrapsAround) {
  constexpr size_t kBytes = 32'000;
  for (uint64_t round = 0; round < 3; ++round) {
    for (uint64_t i = 0; i < 3; ++i) CopyAfter(bad_.tensor(), i, {PieceOf(16 * i + round, kBytes)});
    for (uint64_t i = 0; i < 2; ++i)
      EXPECT_EQ(Take().value().bytes, BytesOf(16 * i + round, kBytes));
    EXPECT_FALSE(Take());
  }
}

TEST_F(CopyRingTest, RefusesWhatItCouldNeverCopy) {
  const std::array gate = {reducer_->Enqueue(std::array{bad_.tensor()}, stream_.get()).value()};
  const std::vector whole(2, PieceOf(0, 4 * kValues));
  const std::vector many(Copy::kMostPieces + 1, PieceOf(0, 4));
  EXPECT_FALSE(ring_->Enqueue(1, whole, stream_.get(), gate).ok());
  EXPECT_FALSE(ring_->Enqueue(1, many, stream_.get(), gate).ok());
  EXPECT_FALSE(ring_->Enqueue(1, {many.data(), 1}, nullptr, gate).ok());
  EXPECT_FALSE(Take());
}

}  // namespace
}  // namespace healthpill::cuda
