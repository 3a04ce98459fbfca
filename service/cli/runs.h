// `healthpill runs`
#pragma once

#include "absl/status/status.h"
#include "service/cli/terminal.h"
#include "service/store/store.h"

namespace healthpill::cli {

absl::Status PrintRuns(const store::Location& location, Terminal terminal);

}  // namespace healthpill::cli
