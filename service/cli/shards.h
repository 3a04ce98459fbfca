// Puts the pills of a tensor that is cut among ranks back together.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "service/store/reader.h"

namespace healthpill::cli {

// Visits the latest attempts of each run, by step and then by rank. The lowest rank that has a
// shard of a tensor has the whole tensor's record in its place, and the others have none. Returns
// how many shards were left as they are, because their tensor's others are missing.
absl::StatusOr<int64_t> ForEachMergedStep(store::Reader& reader, store::AttemptSpan attempts,
                                          const store::RecordFilter& filter,
                                          const store::Reader::StepVisitor& visit);

}  // namespace healthpill::cli
