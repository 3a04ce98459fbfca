#include "service/recorder/link.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "service/recorder/wire.h"

namespace healthpill::recorder {
namespace {

constexpr size_t kBatchSize = kMostWaitingRows / 8;
constexpr Seconds kBatchPause{0.1};  // In which steps gather, unless there is reason to hurry.

}  // namespace

std::string Shipment::Encode() const {
  std::string batch = notes + status;
  for (const auto& part : parts) batch += EncodePart(*part);
  return batch;
}

Link::Link(const Trainer& trainer, bool keeps_summaries, std::shared_ptr<Mailbox> mailbox)
    : introduction_(EncodeTrainer(trainer)),
      mailbox_(std::move(mailbox)),
      outbox_(trainer.every, trainer.send_every, keeps_summaries) {}

bool Link::HasParts() const { return outbox_.size() > 0 || !unacknowledged_.empty(); }

bool Link::IsIdle() const {
  return !HasParts() && stored_.dropped_rows == outbox_.drops().records &&
         stored_.notes == outline_.notes.size() && !is_failure_new_ && !are_findings_in_flight_ &&
         !(waiters_ > 0 ? findings_.has_changes() : findings_.has_news());
}

bool Link::HasWork() const { return !IsIdle() || (is_closing_ && !stored_.has_closed); }

bool Link::IsUrgent() const {
  return waiters_ > 0 || !unacknowledged_.empty() || outbox_.alarms() > taken_alarms_ ||
         outbox_.size() > kBatchSize / 4;
}

// Wakes the sender only if it would act: once to begin its pause, and once to cut that short.
template <class Change>
void Link::ChangeOutbox(Change change) {
  const auto state = [&] { return std::pair(HasWork(), IsUrgent()); };
  const auto before = state();
  change();
  if (state() != before) sender_called_.notify_one();
  if (outbox_.drops().records > stored_.dropped_rows) mailbox_->PostTrouble("is not keeping up");
}

template <class Condition>
bool Link::HurryUntil(std::unique_lock<std::mutex>& lock, Seconds timeout, Condition condition) {
  ++waiters_;
  if (!condition()) sender_called_.notify_one();
  sender_answered_.wait_for(lock, timeout, [&] { return is_stopped_ || condition(); });
  const bool holds = condition();
  --waiters_;
  return holds;
}

void Link::Tell(std::string note) {
  const std::scoped_lock lock(mutex_);
  outline_.notes.Add(std::move(note));
  sender_called_.notify_one();
}

void Link::TellFailure(ToldFailure failure) {
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(failure);
  is_failure_new_ = true;
  sender_called_.notify_one();
}

std::vector<Finding> Link::Put(const std::shared_ptr<Part>& part, const Verdict& verdict) {
  std::vector<Finding> confirmed;
  const std::scoped_lock lock(mutex_);
  ChangeOutbox([&] {
    outbox_.Put(part, verdict);
    for (const Finding& finding : verdict.findings) {
      if (findings_.Note(finding)) confirmed.push_back(finding);
    }
  });
  return confirmed;
}

std::vector<Finding> Link::findings() const {
  const std::scoped_lock lock(mutex_);
  return findings_.All();
}

void Link::NoteStall() {
  const std::scoped_lock lock(mutex_);
  ChangeOutbox([&] { outbox_.NoteStall(); });
}

void Link::ReleaseHeldSteps(bool and_later_ones) {
  const std::scoped_lock lock(mutex_);
  ChangeOutbox([&] { outbox_.ReleaseHeldSteps(and_later_ones); });
}

int64_t Link::alarms() const {
  const std::scoped_lock lock(mutex_);
  return outbox_.alarms();
}

int64_t Link::dropped_rows() const {
  const std::scoped_lock lock(mutex_);
  return outbox_.drops().records;
}

void Link::AwaitAlarms(int64_t step) {
  std::unique_lock lock(mutex_);
  if (std::exchange(awaited_alarms_, outbox_.alarms()) == outbox_.alarms()) return;
  awaited_step_ = step;
  const Clock::time_point start = Clock::now();
  HurryUntil(lock, patience_, [&] { return is_down_ || !HasParts(); });
  patience_ -= Clock::now() - start;
}

bool Link::Flush(Seconds timeout) {
  std::unique_lock lock(mutex_);
  return HurryUntil(lock, timeout, [&] { return IsIdle(); });
}

bool Link::Finish(Seconds timeout) {
  std::unique_lock lock(mutex_);
  is_closing_ = true;
  outbox_.NoteEnd();
  return HurryUntil(lock, timeout, [&] { return IsIdle() && (stored_.has_closed || is_down_); });
}

void Link::Stop() {
  const std::scoped_lock lock(mutex_);
  is_stopped_ = true;
  for (const auto& part : std::exchange(unacknowledged_, {})) outbox_.CountAsDropped(*part);
  for (const auto& part : outbox_.Take(outbox_.size())) outbox_.CountAsDropped(*part);
  if (const int64_t dropped = outbox_.drops().records; dropped > 0) {
    mailbox_->PostTrouble(absl::StrCat("did not acknowledge ", dropped, " records in time"));
  }
  sender_called_.notify_one();
  sender_answered_.notify_all();
}

void Link::NoteConnected() {
  const std::scoped_lock lock(mutex_);
  stored_.nodes = stored_.notes = 0;
  findings_.SendAgain();
  is_down_ = false;
}

std::optional<Shipment> Link::AwaitShipment(std::optional<Seconds> heartbeat) {
  std::unique_lock lock(mutex_);
  const auto has_work = [&] { return is_stopped_ || HasWork(); };
  if (heartbeat) {
    sender_called_.wait_for(lock, *heartbeat, has_work);
  } else {
    sender_called_.wait(lock, has_work);
  }
  sender_called_.wait_for(lock, kBatchPause, [&] { return is_stopped_ || IsUrgent(); });
  if (is_stopped_) return std::nullopt;

  if (unacknowledged_.empty()) unacknowledged_ = outbox_.Take(kBatchSize);
  if (outbox_.size() == 0) taken_alarms_ = outbox_.alarms();
  in_flight_ = stored_;
  Shipment shipment{outline_.nodes.Read(in_flight_.nodes)};
  // No step may come before its nodes, and those may fill several batches.
  are_parts_in_flight_ = in_flight_.nodes - stored_.nodes < BatchLog::kMostInABatch;
  if (!are_parts_in_flight_) return shipment;

  shipment.notes += outline_.notes.Read(in_flight_.notes);
  in_flight_.dropped_rows = outbox_.drops().records;
  in_flight_.has_closed |= is_closing_ && outbox_.size() == 0;
  shipment.status = EncodeStatus(outbox_.drops(), in_flight_.has_closed && !stored_.has_closed);
  shipment.parts = unacknowledged_;
  const auto is_whole = [](const auto& part) { return !part->summary; };
  if (waiters_ > 0 || findings_.has_news() || std::ranges::any_of(shipment.parts, is_whole)) {
    are_findings_in_flight_ = findings_.has_changes();
    shipment.notes += EncodeFindings(findings_.TakeChanges());
  }
  is_failure_new_ = false;
  return shipment;
}

void Link::Acknowledge() {
  Parts stored;  // Freed after the lock.
  const std::scoped_lock lock(mutex_);
  stored_ = in_flight_;
  is_down_ = are_findings_in_flight_ = false;
  findings_.NoteStored();
  if (are_parts_in_flight_) stored.swap(unacknowledged_);
  // The sender has caught up past the failure, so the next one gets patience of its own.
  if (!stored.empty() && stored.back()->step != awaited_step_ && outbox_.size() == 0) {
    patience_ = kPatience;
  }
  sender_answered_.notify_all();
}

bool Link::NoteFailure(std::string trouble, Seconds pause) {
  std::unique_lock lock(mutex_);
  if (!is_stopped_) mailbox_->PostTrouble(std::move(trouble));
  is_down_ = true;
  sender_answered_.notify_all();
  sender_called_.wait_for(lock, pause, [&] { return is_stopped_ || is_failure_new_; });
  is_failure_new_ = false;
  return !is_stopped_;
}

LastWord Link::last_word() const {
  const std::scoped_lock lock(mutex_);
  return {outbox_.drops(), is_stopped_ && !stored_.has_closed, failure_};
}

}  // namespace healthpill::recorder
