// `healthpill delete`
#pragma once

#include <string>

#include "absl/status/status.h"
#include "service/cli/terminal.h"
#include "service/store/store.h"

namespace healthpill::cli {

struct DeleteOptions {
  store::Location store;
  std::string run;
};

// From the ranks' files and from the store, whichever have it.
absl::Status DeleteRun(const DeleteOptions& options, Terminal terminal);

}  // namespace healthpill::cli
