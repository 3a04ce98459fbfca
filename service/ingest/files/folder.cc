#include "service/ingest/files/folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <system_error>
#include <tuple>

#include "absl/strings/ascii.h"
#include "kernels/status_macros.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/files/frames.h"

namespace healthpill::files {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".pills";
constexpr int kLevelsSearched = 3;

std::vector<fs::directory_entry> EntriesOf(const fs::path& folder, std::error_code& error) {
  std::vector<fs::directory_entry> entries;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    entries.push_back(*entry);
  }
  return entries;
}

std::vector<fs::path> PathsIn(const fs::path& top, std::vector<std::string>& faults) {
  std::error_code error;
  std::vector<fs::directory_entry> level = {
      fs::directory_entry(fs::absolute(top, error).lexically_normal(), error)};
  std::vector<fs::path> paths;
  for (int depth = 0; depth <= kLevelsSearched; ++depth) {
    for (const fs::directory_entry& entry : std::exchange(level, {})) {
      if (entry.path().extension() == kExtension && entry.is_regular_file(error)) {
        paths.push_back(entry.path());
      } else if (depth < kLevelsSearched && entry.is_directory(error)) {
        std::ranges::move(EntriesOf(entry.path(), error), std::back_inserter(level));
        if (error && entry.path().filename() != "lost+found") {
          faults.push_back(
              fmt::format("{:?} is left out: {}", entry.path().string(), error.message()));
        }
      }
    }
  }
  std::ranges::sort(paths);
  return paths;
}

// Nothing for a file whose first frame has yet to be written.
absl::StatusOr<std::optional<RankFile>> Identify(const fs::path& path) {
  // NFS refreshes what it knows of a file when the file is opened.
  std::ifstream stream(path, std::ios::binary);
  std::error_code error(stream ? 0 : errno, std::generic_category());
  RankFile file{path};
  if (!error) file.modified = fs::last_write_time(path, error).time_since_epoch().count();
  if (!error) file.size = fs::file_size(path, error);
  if (error) return absl::UnavailableError(error.message());

  FrameReader frames(stream, file.size);
  v1::Batch batch;
  for (uint64_t offset = 0;;) {
    HP_ASSIGN_OR_RETURN(const Piece piece, frames.Read(offset, batch));
    if (piece.kind == Piece::Kind::kBatch) break;
    if (piece.kind == Piece::Kind::kTail) {
      if (offset == 0) return std::nullopt;
      return absl::DataLossError("it is no rank's file, or all of it is damaged");
    }
    offset = piece.end;
  }
  const v1::Trainer& trainer = batch.trainer();
  file.run = std::string(absl::StripAsciiWhitespace(trainer.run()));
  file.rank = trainer.rank();
  file.job_ranks = trainer.ranks();
  file.id = trainer.id();
  file.trainer = std::make_shared<v1::Trainer>(trainer);
  if (file.run.empty() || file.id.empty()) {
    return absl::InvalidArgumentError("its trainer has no run or no id");
  }
  return file;
}

bool IsLeftByTrainer(const fs::path& path) {
  const std::string name = path.filename();
  return (name.starts_with("rank") && name.ends_with(".inputs.pt")) ||
         (name.starts_with("failure.") && name.ends_with(".json"));
}

}  // namespace

Folder Scan(const fs::path& folder, const std::string& name_part) {
  Folder found;
  std::map<std::pair<std::string, int64_t>, RankFile> by_trainer;
  for (const fs::path& path : PathsIn(folder, found.faults)) {
    if (path.filename().string().find(name_part) == std::string::npos) continue;
    absl::StatusOr<std::optional<RankFile>> file = Identify(path);
    if (!file.ok()) {
      found.faults.push_back(
          fmt::format("{:?} is left out: {}", path.string(), std::string(file.status().message())));
    } else if (std::optional<RankFile>& known = *file) {
      // Of two copies, the longer is the later.
      RankFile& kept = by_trainer[{known->id, known->rank}];
      if (known->size > kept.size) kept = *std::move(known);
    }
  }
  for (auto& [trainer, file] : by_trainer) found.files.push_back(std::move(file));
  std::ranges::stable_sort(found.files, {},
                           [](const RankFile& file) { return file.trainer->start_time_us(); });
  return found;
}

absl::Status Rename(std::vector<RankFile>& files, const std::string& run) {
  if (std::ranges::adjacent_find(files, std::not_equal_to(), &RankFile::run) != files.end()) {
    return absl::InvalidArgumentError("--run names one run, so give the folder of just that one");
  }
  for (RankFile& file : files) {
    const auto trainer = std::make_shared<v1::Trainer>(*file.trainer);
    trainer->set_run(run);
    trainer->set_id(file.id + " as " + run);  // The store may have it under its own name too.
    file.trainer = trainer;
    file.run = run;
  }
  return absl::OkStatus();
}

absl::Status RemoveRun(const fs::path& folder, const std::string& run) {
  std::vector<std::string> faults;
  std::set<fs::path> parents;
  std::error_code error;
  for (const fs::path& path : PathsIn(folder, faults)) {
    const std::optional<RankFile> file = Identify(path).value_or(std::nullopt);
    if (!file || file->run != run) continue;
    if (fs::remove(path, error); error) {
      return absl::PermissionDeniedError(
          fmt::format("cannot remove {:?}: {}", path.string(), error.message()));
    }
    parents.insert(path.parent_path());
  }
  for (const fs::path& parent : parents) {
    const std::vector<fs::directory_entry> rest = EntriesOf(parent, error);
    if (!std::ranges::all_of(rest, IsLeftByTrainer, &fs::directory_entry::path)) continue;
    for (const fs::directory_entry& entry : rest) fs::remove(entry.path(), error);
    if (!fs::equivalent(parent, folder, error)) fs::remove(parent, error);
  }
  return absl::OkStatus();
}

}  // namespace healthpill::files
