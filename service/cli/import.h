// `healthpill import`
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/engine.h"
#include "service/cli/terminal.h"

namespace healthpill::cli {

struct ImportOptions {
  std::filesystem::path source;
  std::filesystem::path logdir;
  std::string run;  // Empty to name each run after its folder.
  EngineOptions engine;
};

// Returns the exit status: 1 if some file was skipped.
absl::StatusOr<int> ImportDumps(const ImportOptions& options, Terminal terminal);

}  // namespace healthpill::cli
