// `healthpill show`
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "service/cli/terminal.h"
#include "service/store/store.h"

namespace healthpill::cli {

struct ShowOptions {
  store::Location store;
  std::string tensor;
  std::string run;  // Empty for the latest.
  std::optional<int64_t> attempt;
  std::optional<int64_t> rank;  // Nothing for the lowest that has the tensor.
  std::optional<Role> role;     // Nothing for the tensor itself, and not its gradient.
};

// One tensor's place in the graph, its source line and its history on one rank.
absl::Status ShowTensor(const ShowOptions& options, Terminal terminal);

}  // namespace healthpill::cli
