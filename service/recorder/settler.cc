#include "service/recorder/settler.h"

#include <algorithm>
#include <utility>

namespace healthpill::recorder {
namespace {

// A value that is always absorbed may turn bad in every other step.
constexpr int64_t kMostCausesOfALine = 256;

}  // namespace

Settler::Settler(bool has_light_steps, bool makes_summaries, Consumer consumer)
    : consumer_(std::move(consumer)), triage_(has_light_steps, makes_summaries) {}

void Settler::Recall(const rules::EarlierSteps& earlier) {
  const std::scoped_lock lock(settling_);
  triage_.Recall(earlier);
}

void Settler::Put(std::shared_ptr<Part> part) {
  const std::scoped_lock lock(queue_mutex_);
  queue_.push_back(std::move(part));
}

bool Settler::SettleReady() {
  const std::scoped_lock lock(settling_);
  while (const std::shared_ptr<Part> part = Oldest()) {
    if (!part->IsReady()) return false;
    SettleOldest(part);
  }
  return true;
}

void Settler::GiveUp() {
  const std::scoped_lock lock(settling_);
  while (const std::shared_ptr<Part> part = Oldest()) SettleOldest(part);
}

std::optional<int64_t> Settler::oldest_step() const {
  const std::shared_ptr<Part> part = Oldest();
  return part ? std::optional(part->step) : std::nullopt;
}

std::shared_ptr<Part> Settler::Oldest() const {
  const std::scoped_lock lock(queue_mutex_);
  return queue_.empty() ? nullptr : queue_.front();
}

void Settler::SettleOldest(const std::shared_ptr<Part>& part) {
  part->Settle();
  std::erase_if(part->answers, [&](const Answer& answer) { return IsRepetitive(answer.cause); });
  if (part->ends_step() || !part->rows.empty() || !part->answers.empty() || !part->probes.empty()) {
    AssignOrders(*part);
    consumer_(part, triage_.Judge(*part));
  } else {
    triage_.Judge(*part);  // For its nodes.
  }
  const std::scoped_lock lock(queue_mutex_);
  queue_.pop_front();
}

void Settler::AssignOrders(Part& part) {
  if (std::exchange(last_step_, part.step) != part.step) {
    // A step that is taken up again needs orders that it cannot have used.
    next_order_ = part.step > highest_step_ ? 0 : unused_order_;
    highest_step_ = std::max(highest_step_, last_step_);
  }
  part.first_order = next_order_;
  next_order_ += std::ssize(part.rows);
  unused_order_ = std::max(unused_order_, next_order_);
}

bool Settler::IsRepetitive(const Cause& cause) {
  const SourceLine site = cause.frames.empty() ? SourceLine{} : cause.frames.front();
  return ++causes_[{cause.op, site.file, site.line}] > kMostCausesOfALine;
}

}  // namespace healthpill::recorder
