// `healthpill selftest`
#pragma once

#include <ostream>

#include "absl/status/status.h"

namespace healthpill::cli {

// Checks the CPU and every GPU against the reference, and prints how fast each one is. Having no
// GPU is no failure; having one that is wrong or unusable is.
absl::Status RunSelftest(std::ostream& out);

}  // namespace healthpill::cli
