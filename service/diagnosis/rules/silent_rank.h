// A rank that has stopped sending while others go on.
#pragma once

#include "service/diagnosis/rules/job.h"
#include "service/rules/vanished_gradient.h"

namespace healthpill::diagnosis {

struct SilentRank {
  static constexpr std::string_view kKind = "silent_rank";
  using ListedBefore = rules::VanishedGradient;

  // Ranks that train in step are at most one apart, and a reader may catch them between commits.
  static constexpr int64_t kStepsUntilSilent = 3;
  static constexpr int64_t kMicrosecondsUntilConfirmed = 60'000'000;

  static std::vector<Warning> OnJob(const Job& job) {
    const RankSteps& furthest =
        *std::ranges::max_element(job.ranks, {}, &RankSteps::last_iteration);
    std::vector<Warning> warnings;
    for (const auto& [attempt, training, last_iteration, past] : job.ranks) {
      if (furthest.last_iteration - last_iteration <
          kStepsUntilSilent * attempt->every * attempt->send_every)
        continue;
      const int64_t silence_us = furthest.attempt->last_write_us - attempt->last_write_us;
      warnings.push_back(
          {{.first_step = training.back().number,
            .is_confirmed = silence_us > kMicrosecondsUntilConfirmed,
            .evidence =
                fmt::format("has gone silent: its last iteration is {}, and others have reached {}",
                            last_iteration, furthest.last_iteration)},
           attempt->rank});
    }
    return warnings;
  }
};

}  // namespace healthpill::diagnosis
