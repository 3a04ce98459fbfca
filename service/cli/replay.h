// `healthpill replay`
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "service/cli/terminal.h"
#include "service/store/store.h"

namespace healthpill::cli {

struct ReplayOptions {
  store::Location store;
  std::string run;  // Empty for the latest.
  std::filesystem::path script;
  std::string format = "text";
};

// Finds what the run's failure has saved, and has the Python package replay that. Returns the
// package's exit status.
absl::StatusOr<int> Replay(const ReplayOptions& options, Terminal terminal);

}  // namespace healthpill::cli
