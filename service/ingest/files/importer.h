// Copies ranks' files into a store.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/ingest/files/folder.h"
#include "service/store/store.h"

namespace healthpill::files {

// What the store has already is not stored twice. Unless `run` is empty, the files must be of one
// run, which gets that name. `progress` is given the share that is done.
//
// Returns a sentence for each file of which a part is left out, and fails if the store does.
absl::StatusOr<std::vector<std::string>> Import(std::span<const RankFile> files,
                                                const std::string& run,
                                                const store::Location& store,
                                                const std::function<void(double)>& progress);

}  // namespace healthpill::files
