// Finds a loss that has risen far past its earlier level and noise, and has stayed there.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "service/model/loss/step_loss.h"
#include "service/model/loss/training_traits.h"
#include "service/model/loss/window.h"
#include "service/model/record.h"

namespace healthpill {

// collector.proto explains the fields.
struct Divergence {
  static constexpr std::string_view kKind = "diverged";

  int64_t first_step = 0;
  int64_t found_step = 0;
  double earlier_level = 0;
  double level = 0;
  double recovery_level = 0;
  std::optional<int64_t> last_step;
};

// The store keeps a divergence as a finding about the loss.
Finding ToFinding(const Divergence& divergence, std::string loss);

// Beside that it keeps the level below which the loss has come back, for when the rules are stopped
// before it does. The fact's step is the finding's `found_step`.
Fact RecoveryFact(const Divergence& divergence);

// The loss has come back once its median over this many steps is no higher than that level.
inline constexpr int64_t kStepsOfARecovery = 10;

class DivergenceDetector {
 public:
  // Gives a divergence in the step in which it is found, and again if the loss comes back.
  std::optional<Divergence> Note(int64_t step, const StepLoss& loss);

  bool has_diverged() const { return divergence_.has_value(); }

  // Keeps only what is known of the run as a whole. The next losses make a new baseline.
  void ForgetRecentSteps();

  // The step since which the loss has been above its usual range, until a divergence is found.
  std::optional<int64_t> rising_since() const { return divergence_ ? std::nullopt : rising_since_; }

  // Whether the loss is high enough for a divergence, and has not stayed there for long enough.
  bool is_suspect() const { return !excursion_.empty() && !divergence_; }

  // Of a loss that is many times too high, and may yet come back. It
  // stands for a divergence if training ends here.
  std::optional<Divergence> explosion() const;

 private:
  struct Baseline {
    double level = 0;
    double noise = 0;
  };

  struct Limit {
    Baseline baseline;
    double threshold = 0;  // A loss that stays above this has diverged.
  };

  Baseline RecentBaseline() const;
  bool IsSmooth(Baseline recent) const;
  Limit FindLimit() const;
  Limit LimitAbove(Baseline baseline, double factor_without_progress) const;
  void DateTheRise(int64_t step, double loss);
  void AddToBaseline(double loss);
  void EndExcursion();
  bool HasStayed() const;
  std::optional<Divergence> NoteAfterDivergence(int64_t step, double loss);

  TrainingTraits traits_;
  Window baseline_losses_{64};  // The losses before the excursion.
  int64_t baseline_steps_ = 0;
  double first_ = 0;
  double peak_ = 0;               // Of all steps that were well.
  std::optional<Baseline> best_;  // The lowest that was smooth.
  std::optional<int64_t> rising_since_;
  std::vector<double> excursion_;  // The losses since one was past the limit.
  Limit limit_;                    // As it was before the excursion.
  std::optional<Divergence> divergence_;
};

}  // namespace healthpill
