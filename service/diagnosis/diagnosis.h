// Whether a run went wrong, where, and why.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/attempts.h"
#include "service/diagnosis/attendance.h"
#include "service/diagnosis/divergence/origin.h"
#include "service/diagnosis/trace/origin.h"
#include "service/diagnosis/trace/unfinished.h"
#include "service/diagnosis/warnings.h"
#include "service/store/reader.h"

namespace healthpill::diagnosis {

enum class Verdict { kHealthy, kNonFinite, kNoData, kDiverged };

// How far the damage got on one rank.
struct Spread {
  int64_t rank = 0;
  int64_t step = 0;  // The rank's first bad step.
  // Each as it was first seen bad, in the steps soon after. Empty for a rank that another stands
  // for.
  std::vector<Record> weights;
};

// An attempt that went wrong and was followed by another.
struct FailedAttempt {
  store::StoredAttempt attempt;
  Record origin;
};

// An attempt that went on from an earlier one's steps.
struct Restart {
  int64_t attempt = 0;
  int64_t step = 0;
};

// One of several that a process has trained.
struct JudgedModel {
  int64_t attempt = 0;
  Verdict verdict = Verdict::kNoData;
  int64_t steps = 0;
  std::optional<Record> origin;
};

struct Diagnosis {
  Verdict verdict = Verdict::kNoData;
  std::string run;
  int64_t attempt = 0;  // The latest of the lowest rank, for the model that the verdict is about.
  std::vector<JudgedModel> models;  // Empty if there is only one.
  int64_t ranks = 0;
  int64_t steps = 0;             // The most that any rank has, summed over the models.
  int64_t summarized_steps = 0;  // Of those, in that rank's latest attempt.
  int64_t records = 0;
  int64_t rejects = 0;
  std::string why_no_pills;  // Set if most tensors got none, which makes the verdict kNoData.
  // These cover all ranks.
  std::set<std::string> blind_spots;  // What trainers say that they cannot see.
  Drops drops;
  Gap gap;
  int64_t thinned_steps = 0;
  Attendance attendance;
  std::vector<Restart> restarts;  // Of the lowest rank.

  std::optional<Origin> origin;          // For kNonFinite and kDiverged.
  std::optional<DivergedLoss> diverged;  // For kDiverged.

  // For kNonFinite.
  std::optional<Record> reached;  // Nothing if the loss scaler skipped step after step.
  std::vector<RunUp> run_up;      // The origin first, then its inputs.
  std::vector<Spread> spread;     // The origin's rank first.
  std::vector<Origin> other_origins;
  // If the origin's rank got the damage from another: those that may have, as their step is
  // missing.
  std::vector<int64_t> missing_ranks;

  std::vector<Record> expected;  // Non-finite values that were absorbed, each as first seen.
  int64_t expected_rank = 0;     // The first that had any.
  std::vector<int64_t> skipped_steps;
  bool has_dropped_steps = false;  // Whether on_failure="skip" left out any of those.
  std::vector<FailedAttempt> failed_attempts;
  std::vector<UnfinishedStep> unfinished;
  Warnings warnings;

  // Whether the verdict would stand even if the trainer went on.
  bool has_surely_diverged() const {
    return std::ranges::any_of(warnings.divergences, &Warning::is_confirmed);
  }
};

// Judges the latest attempt of each rank, each model of a sweep, and any other job that ran beside
// them. `attempts` are all those of one run. With a `step`, the verdict is on that step alone, in
// the latest attempt that has it.
absl::StatusOr<Diagnosis> Diagnose(store::Reader& reader, store::AttemptSpan attempts,
                                   std::optional<int64_t> step = std::nullopt);

}  // namespace healthpill::diagnosis
