// Where a divergence began, and why.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "service/diagnosis/divergence/movers.h"
#include "service/diagnosis/rank_steps.h"
#include "service/diagnosis/trace/origin.h"

namespace healthpill::diagnosis {

struct DivergedLoss {
  Warning finding;   // On the origin's rank, if that has one.
  int64_t rank = 0;  // Of the movers.
  Movers movers;
  std::optional<int64_t> last_well_step;
  bool began_on_one_rank = false;  // Of several that were compared.
};

struct DivergenceTrace {
  Origin origin;
  DivergedLoss loss;
};

// `findings` are those of the ranks that have diverged: at least one.
absl::StatusOr<DivergenceTrace> TraceDivergence(store::Reader& reader,
                                                std::span<const RankSteps> ranks,
                                                std::vector<Warning> findings);

}  // namespace healthpill::diagnosis
