// What every command that reads does first.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/cli/terminal.h"
#include "service/store/store.h"

namespace healthpill::cli {

// Brings the index of the logdir's files up to date, at least for `run` unless that is empty, and
// returns the location with it. Files that cannot be read are named on the notes.
absl::StatusOr<store::Location> Indexed(store::Location location, const std::string& run,
                                        Terminal terminal);

struct OpenedRun {
  std::unique_ptr<store::Reader> reader;
  std::vector<store::StoredAttempt> attempts;  // At least one.
};

// Then opens the run, or if `run` is empty the one that was written to last, as it stood in
// `attempt`.
absl::StatusOr<OpenedRun> OpenRun(const store::Location& location, const std::string& run,
                                  Terminal terminal, std::optional<int64_t> attempt = std::nullopt);

// As the user would give it to another command.
std::string StoreFlag(const store::Location& location);

}  // namespace healthpill::cli
