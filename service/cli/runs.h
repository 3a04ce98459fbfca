// `healthpill runs`
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/cli/terminal.h"
#include "service/store/reader.h"

namespace healthpill::cli {

absl::Status PrintRuns(const std::filesystem::path& logdir, Terminal terminal);

// Fails, naming the runs that there are, if `run` is not among them.
absl::StatusOr<std::vector<store::StoredAttempt>> AttemptsOfRun(
    const std::vector<store::StoredAttempt>& attempts, const std::string& run);

}  // namespace healthpill::cli
