// Where the index of a logdir lies among the temporary files, and for how long it stays there.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "service/store/logdir.h"

namespace healthpill::files {

// The folder with all of this user's indexes.
std::filesystem::path IndexRoot();

// It need not exist. Empty if the user has no folder of their own there.
std::filesystem::path IndexOf(const std::filesystem::path& logdir);

// Waits for other processes. The index's folder then exists, and holds nothing that an earlier
// build or boot wrote.
absl::StatusOr<store::LogdirLock> LockIndex(const std::filesystem::path& logdir);

void RemoveIndex(const std::filesystem::path& logdir);

}  // namespace healthpill::files
