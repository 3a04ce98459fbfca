// Decides which steps are sent, and which are dropped when too many wait.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "service/recorder/part.h"
#include "service/recorder/recent_steps.h"
#include "service/recorder/retention.h"

namespace healthpill::recorder {

// For one thread at a time.
class Outbox {
 public:
  // With `keeps_summaries`, a Retention chooses the steps, and the others go as summaries.
  Outbox(int64_t every, int64_t send_every, bool keeps_summaries = false,
         size_t capacity = kMostWaitingRows);

  // Takes a part that has been judged.
  void Put(const std::shared_ptr<Part>& part, const Verdict& verdict);

  // Those that have not been sent whole, of the last few.
  void ReleaseHeldSteps(bool and_later_ones);

  // If summaries are kept, these send what shows where a trainer has ended, or may hang.
  void NoteEnd();
  void NoteStall();

  // The oldest parts, of about this size together.
  Parts Take(size_t most);

  void CountAsDropped(const Part& part);

  size_t size() const { return size_; }       // As Part::size counts.
  int64_t alarms() const { return alarms_; }  // How many parts were not healthy.
  const Drops& drops() const { return drops_; }

 private:
  using Queue = std::deque<std::shared_ptr<Part>>;

  void AddToRecent(const std::shared_ptr<Part>& part, Urgency urgency);
  Retention::Parts Choose(const std::shared_ptr<Part>& part, Urgency urgency, Alarm alarm);
  void Release(const Retention::Parts& parts);
  Queue::iterator LeastNeeded();

  const int64_t every_;
  const int64_t send_every_;
  const size_t capacity_;
  std::optional<Retention> retention_;
  bool sends_all_ = false;
  std::optional<int64_t> released_step_;  // Its later parts must follow.
  std::weak_ptr<Part> before_stall_;
  RecentSteps recent_;  // Released or not.
  Queue queue_;
  size_t size_ = 0;
  int64_t alarms_ = 0;
  Drops drops_;
  std::optional<int64_t> last_dropped_step_;
};

}  // namespace healthpill::recorder
