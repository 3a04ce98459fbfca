// `healthpill serve` and `view`
#pragma once

#include "absl/status/status.h"
#include "service/cli/terminal.h"
#include "service/server/service.h"

namespace healthpill::cli {

// Each returns only if it cannot start. On SIGINT or SIGTERM it ends the process.
absl::Status Serve(const server::ServeOptions& options, Terminal terminal);

// Serves the page for ranks' files or a store, and receives nothing.
absl::Status View(const server::SiteOptions& options, Terminal terminal);

}  // namespace healthpill::cli
