// Decides which of the divergences that the rules have found still last.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/rank_steps.h"

namespace healthpill::diagnosis {

class Divergences {
 public:
  // After a non-finite value, which `has_failed` tells of, none lasts.
  explicit Divergences(bool has_failed) : has_failed_(has_failed) {}

  // Takes those among the findings of a rank's latest attempt.
  void Take(const RankSteps& rank, std::vector<Finding>& findings, std::span<const Fact> facts);

  // Takes those among the findings of an earlier attempt, of which these `steps` were kept.
  void TakePast(int64_t rank, store::Interval steps, std::vector<Finding>& findings,
                std::span<const Fact> facts);

  // Returns those that last, and adds the others to `warnings` as spikes of the loss.
  absl::StatusOr<std::vector<Warning>> Judge(store::Reader& reader,
                                             std::span<const RankSteps> ranks,
                                             std::vector<Warning>& warnings) &&;

 private:
  // One that lasted when its rules stopped, as the trainer or the server was restarted.
  struct Interrupted {
    Warning warning;
    int64_t last_checked_step = 0;
    std::optional<double> recovery_level;
  };

  void Interrupt(Warning warning, int64_t last_checked_step, std::span<const Fact> facts);
  absl::StatusOr<std::vector<double>> LatestLevels(store::Reader& reader,
                                                   std::span<const RankSteps> ranks) const;

  const bool has_failed_;
  std::vector<Warning> lasting_;
  std::vector<Warning> ended_;
  std::vector<Interrupted> interrupted_;
};

}  // namespace healthpill::diagnosis
