#include "tests/kernels/feed.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace healthpill {
namespace {

std::future<Pill> Finish(Reduction reduction) {
  auto promise = std::make_shared<std::promise<Pill>>();
  std::future<Pill> future = promise->get_future();
  std::move(reduction).Finish([promise](const Pill& pill) { promise->set_value(pill); });
  return future;
}

Slice CutOff(Slice& bytes, size_t most, std::mt19937& random) {
  const Slice piece = bytes.first(std::min(bytes.size(), random() % (most + 1)));
  bytes = bytes.subspan(piece.size());
  return piece;
}

}  // namespace

std::future<Pill> Feed(Engine& engine, const Case& tensor, size_t max_chunk, std::mt19937& random) {
  Reduction reduction(engine, tensor.dtype);
  for (Slice left = tensor.bytes; !left.empty();) {
    std::vector<Slice> slices;
    for (Slice chunk = CutOff(left, max_chunk, random); !chunk.empty();) {
      slices.push_back(CutOff(chunk, max_chunk / 3 + 1, random));
    }
    reduction.Add(SliceReader(slices));
  }
  return Finish(std::move(reduction));
}

std::future<Pill> Feed(Engine& engine, const Case& tensor) {
  Reduction reduction(engine, tensor.dtype);
  reduction.Add(SliceReader(Slice(tensor.bytes)));
  return Finish(std::move(reduction));
}

void ExpectRightPills(Engine& engine, const std::vector<Case>& tensors, size_t max_chunk,
                      unsigned seed) {
  std::mt19937 random(seed);
  std::vector<std::future<Pill>> pills;
  pills.reserve(tensors.size());
  for (const Case& tensor : tensors) pills.push_back(Feed(engine, tensor, max_chunk, random));
  engine.Flush();
  for (size_t i = 0; i < tensors.size(); ++i) {
    EXPECT_TRUE(MatchesReference(tensors[i], pills[i].get()));
  }
}

}  // namespace healthpill
