// A folder that one process alone writes to.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"

namespace healthpill::store {

using LogdirLock = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// Creates the folder if need be, and logs a warning if it is on a network's file system.
absl::StatusOr<LogdirLock> LockLogdir(const std::filesystem::path& logdir);

}  // namespace healthpill::store
