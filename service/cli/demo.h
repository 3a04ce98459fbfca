// `healthpill demo`
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "service/cli/terminal.h"

namespace healthpill::cli {

// Serves, replays a recorded run that diverges, and diagnoses it. With no `logdir`, the store
// is a temporary one.
absl::Status RunDemo(const std::filesystem::path& logdir, Terminal terminal);

}  // namespace healthpill::cli
