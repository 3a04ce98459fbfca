// Finds a loss that has risen far past its earlier level and noise, and has stayed there.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "service/model/loss/step_loss.h"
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
  std::optional<int64_t> last_step;
};

// The store keeps a divergence as a finding about the loss.
Finding ToFinding(const Divergence& divergence, std::string loss);

class DivergenceDetector {
 public:
  // Gives a divergence in the step in which it is found, and again if the loss comes back.
  std::optional<Divergence> Note(int64_t step, const StepLoss& loss);

  const std::optional<Divergence>& lasting() const { return divergence_; }

  // The step since which the loss has been above its usual range, until a divergence is found.
  std::optional<int64_t> rising_since() const { return divergence_ ? std::nullopt : rising_since_; }

  // Whether the loss is high enough for a divergence, and has not stayed there for long enough.
  bool is_suspect() const { return !excursion_.empty() && !divergence_; }

  // Of a loss that is many times too high, and may yet come back. It
  // stands for a divergence if training ends here.
  std::optional<Divergence> explosion() const;

  void Fields(auto& archive) {
    archive(habits_, well_, well_steps_, first_, peak_, best_, rising_since_, excursion_, limit_,
            divergence_);
  }

 private:
  struct Baseline {
    double level = 0;
    double noise = 0;
  };

  struct Limit {
    Baseline baseline;
    double far = 0;  // A loss that stays above this has diverged.
  };

  Baseline RecentBaseline() const;
  bool IsSmooth(Baseline recent) const;
  Limit FindLimit() const;
  Limit LimitAbove(Baseline baseline, double factor_without_progress) const;
  void DateTheRise(int64_t step, double loss);
  void NoteWell(double loss);
  void EndExcursion();
  bool HasStayed() const;
  std::optional<Divergence> NoteAfterDivergence(int64_t step, double loss);

  LossHabits habits_;
  Window well_{64};  // The losses before the excursion.
  int64_t well_steps_ = 0;
  double first_ = 0;
  double peak_ = 0;               // Of all steps that were well.
  std::optional<Baseline> best_;  // The lowest that was smooth.
  std::optional<int64_t> rising_since_;
  std::vector<double> excursion_;  // The losses since one was past the limit.
  Limit limit_;                    // As it was before the excursion.
  std::optional<Divergence> divergence_;
};

}  // namespace healthpill
