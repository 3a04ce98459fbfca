// Work on many files at once, since each read of a cluster's disk is a round trip.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

namespace healthpill::files {

// Calls `work` with each index below `count`, on this thread and a few more.
template <class Work>
void ForEachInParallel(size_t count, const Work& work) {
  constexpr size_t kMostThreads = 8;
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t index = next++; index < count; index = next++) work(index);
  };
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 < std::min(count, kMostThreads)) helpers.emplace_back(take_turns);
  take_turns();
}

}  // namespace healthpill::files
