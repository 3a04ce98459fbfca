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

// Of the run last written to if `run` is empty. Fails with kNotFound, naming the runs that there
// are, if there is no such run.
absl::StatusOr<std::vector<store::StoredAttempt>> AttemptsOfRun(
    const std::vector<store::StoredAttempt>& attempts, const std::string& run);

}  // namespace healthpill::cli
