// Reads the two unary calls, which tell where in the user's code each op was made.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/slice_reader.h"
#include "service/store/record.h"

namespace healthpill::tfdbg {

absl::StatusOr<std::vector<Entry>> ReadTracebacks(SliceReader call_traceback);
absl::StatusOr<std::vector<Entry>> ReadSourceFiles(SliceReader debugged_source_files);

}  // namespace healthpill::tfdbg
