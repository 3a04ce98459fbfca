// Puts the pills of a tensor that is cut among ranks back together.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/reader.h"

namespace healthpill::cli {

using RankVisitor = std::function<void(const Attempt&, const Step&, const std::vector<Record>&)>;

// Visits the latest attempts of each run, by step and then by rank. The lowest rank that has a
// shard of a tensor has the whole tensor's record in its place, and the others have none. Returns
// how many shards were left as they are, because their tensor's others are missing.
absl::StatusOr<int64_t> ForEachMergedStep(store::Reader& reader,
                                          const std::vector<store::StoredAttempt>& attempts,
                                          const store::RecordFilter& filter,
                                          const RankVisitor& visit);

}  // namespace healthpill::cli
