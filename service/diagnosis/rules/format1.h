// Findings for steps that were stored in format 1, which kept none.
#pragma once

#include <span>
#include <vector>

#include "service/diagnosis/rank_steps.h"

namespace healthpill::diagnosis {

// Spikes are known for all of those steps. The other rules are run on a sample of them, for as many
// ranks as a budget allows. Returns how many ranks that left out. Each span has an entry for each
// rank.
absl::StatusOr<int64_t> AddFormat1Findings(store::Reader& reader, std::span<const RankSteps> ranks,
                                           std::span<const std::vector<Fact>> facts,
                                           std::span<std::vector<Finding>> findings);

}  // namespace healthpill::diagnosis
