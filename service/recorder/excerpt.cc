#include "service/recorder/excerpt.h"

#include <algorithm>
#include <utility>

#include "service/model/skipped_steps.h"
#include "service/recorder/frame.h"
#include "service/recorder/wire.h"

namespace healthpill::recorder {
namespace {

constexpr size_t kMostExcerptBytes = 16 << 20;
constexpr int64_t kMostDropsExplained = 3;

// The excerpt's diagnosis must not miss the other ranks, nor make up a name.
Trainer Alone(Trainer trainer) {
  if (trainer.run.empty()) trainer.run = trainer.fallback_run;
  if (trainer.run.empty()) trainer.run = "of this process";
  trainer.ranks = 0;
  return trainer;
}

}  // namespace

Excerpt::Excerpt(Trainer trainer)
    : introduction_(FrameOf(EncodeTrainer(InThisProcess(Alone(std::move(trainer)))))) {}

bool Excerpt::Note(const std::shared_ptr<Part>& part, Urgency urgency) {
  const std::scoped_lock lock(mutex_);
  recent_.Add(part);
  if (part->ends_step()) {
    skips_in_a_row_ = part->outcome == Outcome::kSkipped ? skips_in_a_row_ + 1 : 0;
    drops_in_a_row_ = part->outcome == Outcome::kDropped ? drops_in_a_row_ + 1 : 0;
    FollowLoss(*part);
  }
  // Only the first of a streak is news to the ops' histories, and so has a cause.
  const bool begins_drops = part->outcome == Outcome::kDropped && drops_in_a_row_ == 1;
  const bool is_explained = begins_drops && ++drop_streaks_ <= kMostDropsExplained;
  if (is_explained) dropped_steps_.push_back(part->step);
  const bool is_news = urgency == Urgency::kTurnedBad || IsTellingStreak(skips_in_a_row_) ||
                       is_explained || drops_in_a_row_ > 1;
  const bool may_have_failed = part->outcome == Outcome::kHalted || (is_news && !has_failed_);
  if (may_have_failed) steps_owed_ = 2;  // This one and the next.
  if (steps_owed_ > 0) {
    ChooseRecent();
    if (part->ends_step()) {
      --steps_owed_;
      is_due_ = true;
    }
  }
  return may_have_failed;
}

bool Excerpt::is_due() const {
  const std::scoped_lock lock(mutex_);
  return is_due_;
}

bool Excerpt::has_open_case() const {
  const std::scoped_lock lock(mutex_);
  return steps_owed_ > 0 || is_due_;
}

void Excerpt::NoteEnd() {
  const std::scoped_lock lock(mutex_);
  if ((steps_owed_ > 0 || skips_in_a_row_ > 0) && !has_failed_) {
    ChooseRecent();
    is_due_ = true;
  }
}

std::string Excerpt::File(const Outline& outline, std::span<const Finding> findings,
                          bool is_closed) {
  std::unique_lock lock(mutex_);
  // The step under way waits for its end, or it would look as if the trainer had stopped in it.
  auto end = chosen_.end();
  while (!is_closed && end != chosen_.begin() && !(*std::prev(end))->ends_step()) --end;
  const Parts parts(chosen_.begin(), end);
  chosen_.erase(chosen_.begin(), end);
  is_due_ = false;
  lock.unlock();

  if (frames_.size() > kMostExcerptBytes) ForgetFrames();
  while (nodes_framed_ < outline.nodes.size()) {
    frames_ += FrameOf(outline.nodes.Read(nodes_framed_));
  }
  size_t notes_framed = 0;
  frames_ += FrameOf(outline.notes.Read(notes_framed));
  for (const auto& part : parts) frames_ += FrameOf(EncodePart(*part));
  return introduction_ + frames_ +
         FrameOf(EncodeTime(NowInMicroseconds()) + EncodeFindings(findings) +
                 EncodeStatus({}, is_closed));
}

std::vector<int64_t> Excerpt::TakeDroppedSteps() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(dropped_steps_, {});
}

void Excerpt::NoteDivergence() { ForgetFrames(); }

void Excerpt::NoteFailure() {
  ForgetFrames();
  const std::scoped_lock lock(mutex_);
  has_failed_ = true;
  const auto is_halted = [](const auto& part) { return part->outcome == Outcome::kHalted; };
  if (std::ranges::any_of(chosen_, is_halted)) return;
  chosen_.clear();
  steps_owed_ = 0;
  is_due_ = false;
}

void Excerpt::FollowLoss(const Part& part) {
  if (part.trend.divergence && !has_diverged_ && !has_failed_) {
    has_diverged_ = is_due_ = true;
    chosen_.insert(chosen_.end(), before_rise_.begin(), before_rise_.end());
    ChooseRecent();
  }
  if (!part.trend.rising_since) {
    before_rise_.clear();
  } else if (part.trend.rising_since == part.step) {
    before_rise_.assign(recent_.parts().begin(), recent_.parts().end());
  }
}

void Excerpt::ChooseRecent() {
  chosen_.insert(chosen_.end(), recent_.parts().begin(), recent_.parts().end());
  recent_.Clear();
}

void Excerpt::ForgetFrames() {
  frames_.clear();
  nodes_framed_ = 0;
}

}  // namespace healthpill::recorder
