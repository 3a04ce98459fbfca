// Finds the ranks' files in a folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "service/model/trainer_facts.h"
#include "service/store/reader.h"

namespace healthpill::v1 {
class Trainer;
}

namespace healthpill::files {

// Tells a file that has changed from one that has not.
struct FileVersion {
  uint64_t size = 0;
  int64_t modified = 0;

  bool operator==(const FileVersion&) const = default;
};

struct OpenFile {
  explicit OpenFile(const std::filesystem::path& path);

  std::ifstream stream;
  FileVersion version;
  absl::Status status;
};

// What a file's first frames and its last say.
struct RankFile {
  std::filesystem::path path;
  FileVersion version;
  std::shared_ptr<const v1::Trainer> trainer;
  store::StoredAttempt attempt;
  // A trainer that has not closed has stopped if its process has ended on this machine, or if it
  // has missed many heartbeats.
  TrainerState state = TrainerState::kRunning;
  std::vector<Fact> facts;  // Of its state, and from its status.
};

struct Folder {
  std::vector<RankFile> files;      // One for each trainer, by run, rank and attempt.
  std::vector<std::string> faults;  // A sentence for each file that cannot be read at all.
};

// Looks in the folder and two levels below it. `folder` may also be one file. Files whose names
// lack `name_part` are not opened.
Folder Scan(const std::filesystem::path& folder, const std::string& name_part = "");

// Removes a run's files, with what its trainers left beside them.
absl::Status RemoveRun(const std::filesystem::path& folder, const std::string& run);

}  // namespace healthpill::files
