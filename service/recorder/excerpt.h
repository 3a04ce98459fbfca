// The few steps of this rank from which its failure can be diagnosed, as a rank's file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "service/recorder/outline.h"
#include "service/recorder/part.h"
#include "service/recorder/recent_steps.h"
#include "service/recorder/trainer.h"

namespace healthpill::recorder {

// Has each step that turned bad, with its run-up and the step after it; and of a divergence, the
// steps before the loss began to rise, and those before it was found.
//
// Any thread may call Note and is_due. The rest is for whoever diagnoses, one thread at a time.
class Excerpt {
 public:
  explicit Excerpt(Trainer trainer);

  // Takes a part that has been judged. Returns whether its step may be the one that failed.
  bool Note(const std::shared_ptr<Part>& part, Urgency urgency);

  // Whether there are new steps to diagnose.
  bool is_due() const;

  // Training may have ended in the middle of a bad step, or at a skipped one.
  void NoteEnd();

  std::string File(const Outline& outline, std::span<const Finding> findings, bool is_closed);

  // Those of the first few whose updates were dropped, which the next file has.
  std::vector<int64_t> TakeDroppedSteps();

  // These take the diagnosis of that file. A divergence starts a new excerpt, and a later NaN is
  // still reported. After a failure, only a halted step is.
  void NoteDivergence();
  void NoteFailure();

  // Whether a step that turned bad has yet to be diagnosed.
  bool has_open_case() const;

 private:
  // These two need mutex_.
  void FollowLoss(const Part& part);
  void ChooseRecent();

  void ForgetFrames();

  const std::string introduction_;  // As a frame.
  std::string frames_;
  size_t nodes_framed_ = 0;

  mutable std::mutex mutex_;  // Guards all below.
  RecentSteps recent_;        // That are not chosen yet.
  Parts before_rise_;
  Parts chosen_;
  int steps_owed_ = 0;
  int64_t skips_in_a_row_ = 0;
  int64_t drops_in_a_row_ = 0;
  int64_t drop_streaks_ = 0;
  std::vector<int64_t> dropped_steps_;
  bool has_failed_ = false;
  bool has_diverged_ = false;
  bool is_due_ = false;
};

}  // namespace healthpill::recorder
