// `healthpill runs` and `delete`
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/cli/terminal.h"
#include "service/store/store.h"

namespace healthpill::cli {

struct DeleteOptions {
  store::Location store;
  std::string run;
};

absl::Status PrintRuns(const store::Location& location, Terminal terminal);
absl::Status DeleteRun(const DeleteOptions& options, Terminal terminal);

// Of the run last written to if `run` is empty. Fails with kNotFound, naming the runs that there
// are, if there is no such run.
absl::StatusOr<std::vector<store::StoredAttempt>> AttemptsOfRun(store::Reader& reader,
                                                                const std::string& run);

}  // namespace healthpill::cli
