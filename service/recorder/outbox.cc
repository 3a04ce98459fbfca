#include "service/recorder/outbox.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "service/recorder/summarizer.h"

namespace healthpill::recorder {
namespace {

constexpr size_t kUndroppableParts = 64;  // The first that turned bad, among those that wait.
constexpr ptrdiff_t kRowsBeforeAStall = 8;

}  // namespace

Outbox::Outbox(int64_t every, int64_t send_every, bool keeps_summaries, size_t capacity)
    : every_(every),
      send_every_(send_every),
      // A run-up is released all at once, and may be as large as all the recent steps.
      capacity_(keeps_summaries ? 3 * capacity : capacity),
      recent_(keeps_summaries ? Retention::kLongestRunUp : kRunUpSteps, capacity) {
  if (keeps_summaries) retention_.emplace();
}

void Outbox::Put(const std::shared_ptr<Part>& part, const Verdict& verdict) {
  const Urgency urgency = part->trend.divergence ? Urgency::kTurnedBad : verdict.urgency;
  if (urgency != Urgency::kHealthy) ++alarms_;
  AddToRecent(part, urgency);
  Release(Choose(part, urgency, verdict.alarm));
  if (!part->is_released && part->summary_of_step) Release({part->summary_of_step});
}

void Outbox::AddToRecent(const std::shared_ptr<Part>& part, Urgency urgency) {
  part->priority = urgency;
  if (!recent_.parts().empty() && recent_.parts().back()->step == part->step) {
    part->priority = std::max(urgency, recent_.parts().back()->priority);
  }
  recent_.Add(part);
  if (urgency == Urgency::kHealthy) return;
  for (const std::shared_ptr<Part>& earlier : recent_.parts()) {
    const Urgency least = earlier->step == part->step ? part->priority : Urgency::kSuspect;
    earlier->priority = std::max(earlier->priority, least);
  }
}

Retention::Parts Outbox::Choose(const std::shared_ptr<Part>& part, Urgency urgency, Alarm alarm) {
  const Retention::Recent& recent = recent_.parts();
  if (sends_all_) return {part};
  if (retention_) {
    Retention::Parts chosen = retention_->Choose(recent, alarm);
    if (part->step == released_step_) chosen.push_back(part);
    return chosen;
  }
  if (urgency != Urgency::kHealthy) return {recent.begin(), recent.end()};
  const bool is_due = part->priority != Urgency::kHealthy || part->step / every_ % send_every_ == 0;
  return is_due ? Retention::Parts{part} : Retention::Parts();
}

void Outbox::ReleaseHeldSteps(bool and_later_ones) {
  sends_all_ |= and_later_ones;
  if (recent_.parts().empty()) return;
  released_step_ = recent_.parts().back()->step;
  Release({recent_.parts().begin(), recent_.parts().end()});
}

void Outbox::NoteEnd() {
  if (retention_) Release(Retention::LastSteps(recent_.parts()));
}

void Outbox::NoteStall() {
  if (!retention_ || recent_.parts().empty()) return;
  const std::shared_ptr<Part>& last = recent_.parts().back();
  if (last->ends_step() || last->is_released || before_stall_.lock() == last) return;
  before_stall_ = last;
  const std::shared_ptr<Part> summary = SummaryAfter(*last);
  summary->rows.assign(last->rows.end() - std::min(kRowsBeforeAStall, std::ssize(last->rows)),
                       last->rows.end());
  Release({summary});
}

Parts Outbox::Take(size_t most) {
  Parts parts;
  size_t taken = 0;
  for (; !queue_.empty() && taken < most; queue_.pop_front()) {
    taken += queue_.front()->size();
    parts.push_back(std::move(queue_.front()));
  }
  size_ -= taken;
  return parts;
}

void Outbox::CountAsDropped(const Part& part) {
  drops_.records += std::ssize(part.rows);
  if (std::exchange(last_dropped_step_, part.step) != part.step) ++drops_.steps;
}

void Outbox::Release(const Retention::Parts& parts) {
  for (const std::shared_ptr<Part>& part : parts) {
    if (std::exchange(part->is_released, true)) continue;
    queue_.push_back(part);
    size_ += part->size();
  }
  while (size_ > capacity_) {
    const auto part = LeastNeeded();
    if (part == queue_.end()) return;
    size_ -= (*part)->size();
    CountAsDropped(**part);
    queue_.erase(part);
  }
}

// The oldest healthy part. Of the others it is the newest, since causes come first.
Outbox::Queue::iterator Outbox::LeastNeeded() {
  const auto has = [](Urgency priority) {
    return [priority](const auto& part) { return part->priority == priority; };
  };
  const auto healthy = std::find_if(queue_.begin(), queue_.end(), has(Urgency::kHealthy));
  if (healthy != queue_.end()) return healthy;
  const auto suspect = std::find_if(queue_.rbegin(), queue_.rend(), has(Urgency::kSuspect));
  if (suspect != queue_.rend()) return std::prev(suspect.base());
  return queue_.size() > kUndroppableParts ? std::prev(queue_.end()) : queue_.end();
}

}  // namespace healthpill::recorder
