// Decides which steps a rank's file keeps whole. The others are kept as summaries.
//
// Whole are: the first steps; samples, at a spacing that widens as the run grows; the run-up and
// the aftermath of alarms, as far as a ration allows; and the last steps. The file then grows by a
// summary for each step, and by a fixed amount each time that the run's length doubles.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "service/recorder/part.h"

namespace healthpill::recorder {

// For one thread at a time.
class Retention {
 public:
  using Parts = std::vector<std::shared_ptr<Part>>;
  using Recent = std::deque<std::shared_ptr<Part>>;

  // How many steps `recent` should have before its last. A diagnosis searches so many for the
  // tensor that moved first.
  static constexpr size_t kLongestRunUp = 48;

  // `recent` ends with a part that has just been judged. Returns those that are now to be kept,
  // from the oldest. Some may be listed twice.
  Parts Choose(const Recent& recent, Alarm alarm);

  // The steps before the end of a run.
  static Parts LastSteps(const Recent& recent);

 private:
  // What the first steps may take, and what each ration begins with. It is 5 MB or so.
  static constexpr int64_t kRowsAtFirst = 1 << 17;

  // Each kind of alarm has its own, so that a noisy run has some left for its failure.
  enum Ration : uint8_t { kForMinor, kForLoss, kForFailure, kRations };

  struct Terms {
    Ration ration;
    size_t run_up;  // In steps, as is the next.
    int64_t aftermath;
  };

  static Terms TermsOf(Alarm alarm);
  bool IsSample(int64_t step) const;
  void BeginStep(int64_t step);
  void AddRunUp(const auto& parts, Terms terms, Parts& chosen);
  bool Admit(const Part& part);

  std::array<int64_t, kRations> credit_ = {kRowsAtFirst, kRowsAtFirst, kRowsAtFirst};  // In rows.
  int64_t first_steps_ = 0;
  int64_t first_rows_ = 0;
  int64_t sample_rows_ = 0;  // Of training, in the last sample or the first step.
  int64_t aftermath_ = 0;    // The steps that are left of it.
  Ration payer_ = kForMinor;
  bool is_next_owed_ = false;  // After a failure, whatever the ration.
  Parts before_rise_;

  // These are of the step under way.
  enum class Reason : uint8_t { kNone, kFirst, kSample, kAlarm };
  std::optional<int64_t> step_;
  Reason reason_ = Reason::kNone;
  int64_t training_rows_ = 0;
  int64_t evaluation_rows_ = 0;
};

}  // namespace healthpill::recorder
