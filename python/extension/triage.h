// Judges how much a step matters, from its pills and those before it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>

#include "python/extension/record.h"
#include "service/model/loss/divergence.h"
#include "service/model/loss/spikes.h"
#include "service/model/spike.h"

namespace healthpill::python {

enum class Urgency {
  kHealthy,
  kSuspect,    // A spike, a loss that is far too high, or a gradient that is not finite.
  kTurnedBad,  // A kind of non-finite value that the tensor never had.
};

// What a whole step says of the loss.
struct LossTrend {
  std::string loss;  // Its name.
  bool is_suspect = false;
  std::optional<int64_t> rising_since;
  std::optional<Divergence> divergence;  // If one was found, or has ended.
};

// For one thread at a time.
class Triage {
 public:
  // Takes a settled record.
  Urgency Judge(int64_t step, const Record& record);

  // Takes the records since the last call for a step.
  LossTrend EndStep(int64_t step);

 private:
  struct History {
    Kinds kinds = 0;  // That it has ever had.
    Peak peak;
  };

  static constexpr size_t kRoles = static_cast<size_t>(Role::kOptimizer) + 1;

  std::array<std::unordered_map<std::string, History>, kRoles> histories_;  // By role and name.
  StepLoss loss_;
  LossSpikeDetector spikes_;
  DivergenceDetector divergence_;
};

}  // namespace healthpill::python
