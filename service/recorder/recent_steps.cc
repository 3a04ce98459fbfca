#include "service/recorder/recent_steps.h"

#include <utility>

namespace healthpill::recorder {

void RecentSteps::Add(std::shared_ptr<Part> part) {
  if (parts_.empty() || parts_.back()->step != part->step) ++steps_;
  size_ += part->size();
  parts_.push_back(std::move(part));
  while (parts_.size() > 1 && (steps_ > run_up_steps_ + 1 || size_ > capacity_)) {
    if (parts_[0]->step != parts_[1]->step) --steps_;
    size_ -= parts_.front()->size();
    parts_.pop_front();
  }
}

void RecentSteps::Clear() { *this = RecentSteps(run_up_steps_, capacity_); }

}  // namespace healthpill::recorder
