// The parts of the latest step, and of the run-up to it.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>

#include "service/recorder/part.h"

namespace healthpill::recorder {

inline constexpr size_t kRunUpSteps = 8;

// As Part::size counts. A row takes some 400 bytes.
inline constexpr size_t kMostWaitingRows = size_t{1} << 17;

class RecentSteps {
 public:
  explicit RecentSteps(size_t run_up_steps = kRunUpSteps, size_t capacity = kMostWaitingRows)
      : run_up_steps_(run_up_steps), capacity_(capacity) {}

  // Forgets the oldest parts, if there are too many steps or rows. The newest is always kept.
  void Add(std::shared_ptr<Part> part);
  void Clear();

  // The oldest comes first.
  const std::deque<std::shared_ptr<Part>>& parts() const { return parts_; }

 private:
  size_t run_up_steps_;
  size_t capacity_;
  std::deque<std::shared_ptr<Part>> parts_;
  size_t size_ = 0;
  size_t steps_ = 0;
};

}  // namespace healthpill::recorder
