// The index of a folder of ranks' files: an ordinary SQLite store among the temporary files, which
// is a cache and may be removed at any time.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "service/ingest/files/folder.h"
#include "service/ingest/files/index_folder.h"

namespace healthpill::files {

// Reads what is new in `files`, which must be all that the logdir has. Other processes may do the
// same, or read the index, meanwhile. If `run` names a run exactly, only that is read.
absl::Status UpdateIndex(const std::filesystem::path& logdir, std::span<const RankFile> files,
                         const std::string& run = "");

}  // namespace healthpill::files
