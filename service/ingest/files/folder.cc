#include "service/ingest/files/folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <map>
#include <optional>
#include <set>
#include <system_error>
#include <tuple>

#include "absl/strings/ascii.h"
#include "kernels/status_macros.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/files/frames.h"
#include "service/ingest/files/parallel.h"
#include "service/ingest/native/tensor.h"
#include "service/ingest/native/trainer_registry.h"
#include "service/model/fingerprint.h"

namespace healthpill::files {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".pills";
constexpr int kLevelsSearched = 3;

// Several of a trainer's heartbeats. The rest allows for caches and for clocks that differ.
constexpr int64_t kMicrosecondsUntilGone = 120'000'000;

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

// So that times can be added.
int64_t Plausible(int64_t time_us) { return std::clamp<int64_t>(time_us, 0, int64_t{1} << 52); }

std::string OwnPidSpace() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const fs::path space = fs::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? "" : boot + " " + space.string();
}

bool HasStopped(const RankFile& file) {
  static const std::string kPidSpace = OwnPidSpace();
  const v1::Trainer& trainer = *file.trainer;
  const bool is_here = !kPidSpace.empty() && trainer.pid_space() == kPidSpace && trainer.pid() > 0;
  const bool is_gone = (is_here && kill(trainer.pid(), 0) != 0 && errno == ESRCH) ||
                       file.attempt.last_write_us < NowInMicroseconds() - kMicrosecondsUntilGone;
  // A trainer that has just closed has a longer file than the one that we read.
  std::error_code error;
  return is_gone && fs::file_size(file.path, error) == file.version.size;
}

// Reads on to the first frame that names the trainer, and the status, which follows the first.
absl::Status ReadStart(FrameReader& frames, RankFile& file, v1::Status& status) {
  v1::Batch batch;
  for (uint64_t offset = 0, count = 0; !file.trainer || count < 2; ++count) {
    const absl::StatusOr<Piece> piece = frames.Read(offset, batch);
    if (file.trainer && (!piece.ok() || piece->kind == Piece::Kind::kTail)) break;
    HP_RETURN_IF_ERROR(piece.status());
    if (piece->kind == Piece::Kind::kTail) {
      if (offset == 0) break;
      return absl::DataLossError("it is no rank's file, or all of it is damaged");
    }
    offset = piece->end;
    if (piece->kind != Piece::Kind::kBatch) continue;
    if (batch.has_status()) status = batch.status();
    if (batch.has_trainer() && !file.trainer)
      file.trainer = std::make_shared<v1::Trainer>(batch.trainer());
  }
  return absl::OkStatus();
}

// Takes a Batch or a Status.
void NoteEnd(const auto& last, RankFile& file) {
  store::StoredAttempt& attempt = file.attempt;
  attempt.last_write_us = std::max(attempt.last_write_us, Plausible(last.time_us()));
  attempt.drops = {std::max(attempt.drops.steps, last.drops().steps()),
                   std::max(attempt.drops.records, last.drops().tensors())};
  if (last.closing()) file.state = TrainerState::kClosed;
}

std::vector<Fact> FactsOf(TrainerState state, const v1::Status& status) {
  std::vector<Fact> facts = {ToFact(state)};
  for (const std::string& loss : status.losses()) {
    facts.push_back({std::string(Fact::kBlindSpot), loss.substr(0, kMaxNameBytes)});
  }
  if (status.has_failure()) facts.push_back(ToFact(native::ToFailure(status.failure())));
  return facts;
}

// Nothing for a file whose first frame has yet to be written.
absl::StatusOr<std::optional<RankFile>> Identify(const fs::path& path) {
  OpenFile opened(path);
  HP_RETURN_IF_ERROR(opened.status);
  FrameReader frames(opened.stream, opened.version.size);
  RankFile file{path, opened.version};
  v1::Status status;
  HP_RETURN_IF_ERROR(ReadStart(frames, file, status));
  if (!file.trainer) return std::nullopt;
  const v1::Trainer& trainer = *file.trainer;
  HP_ASSIGN_OR_RETURN(Attempt attempt, native::ToAttempt(trainer));
  attempt.run = std::string(absl::StripAsciiWhitespace(trainer.run()));
  if (attempt.run.empty() || trainer.id().empty()) {
    return absl::InvalidArgumentError("its trainer has no run or no id");
  }
  const auto id = static_cast<int64_t>(Fingerprint(trainer.id(), trainer.rank()) >> 1);
  file.attempt = {std::move(attempt), id, Plausible(trainer.start_time_us()),
                  Plausible(trainer.start_time_us())};
  // What keeps the end from being read is reported with the steps that it costs.
  if (v1::Batch last; frames.ReadLast(last).value_or(std::nullopt)) NoteEnd(last, file);
  NoteEnd(status, file);
  if (file.state == TrainerState::kRunning && HasStopped(file)) {
    file.state = TrainerState::kStopped;
    // The page looks for a new time.
    ++file.attempt.last_write_us;
  }
  file.facts = FactsOf(file.state, status);
  return file;
}

using ByTrainer = std::map<std::pair<std::string, int64_t>, RankFile>;  // By id and rank.

// A machine's clock may be behind. If a trainer found a file that has not grown since, it began
// after that one's end, and its own times are moved to say so.
// NOLINTNEXTLINE(misc-no-recursion): at most kDeepest.
void CorrectTimes(RankFile& file, ByTrainer& files, std::set<const RankFile*>& corrected,
                  int depth = 0) {
  constexpr int kDeepest = 4096;
  if (depth == kDeepest || !corrected.insert(&file).second) return;
  store::StoredAttempt& own = file.attempt;
  for (const v1::EarlierFile& seen : file.trainer->earlier_files()) {
    const auto earlier = files.find({seen.id(), own.rank});
    if (earlier == files.end() || earlier->second.version.size != seen.size()) {
      continue;
    }
    CorrectTimes(earlier->second, files, corrected, depth + 1);
    const int64_t end_us = earlier->second.attempt.last_write_us;
    if (own.first_write_us > end_us) continue;
    const int64_t lasted_us = own.last_write_us - own.first_write_us;
    own.first_write_us = Plausible(end_us + 1);
    own.last_write_us = own.first_write_us + lasted_us;
  }
}

void NumberAttempts(std::vector<RankFile>& files) {
  const auto rank_of = [](const RankFile& file) {
    return std::tie(file.attempt.run, file.attempt.rank);
  };
  std::ranges::stable_sort(files, {}, [&](const RankFile& file) {
    return std::pair(rank_of(file), file.attempt.first_write_us);
  });
  for (size_t i = 1; i < files.size(); ++i) {
    if (rank_of(files[i]) == rank_of(files[i - 1])) {
      files[i].attempt.number = files[i - 1].attempt.number + 1;
    }
  }
}

bool IsLeftByTrainer(const fs::path& path) {
  const std::string name = path.filename();
  return (name.starts_with("rank") && name.ends_with(".inputs.pt")) ||
         (name.starts_with("failure.") && name.ends_with(".json")) || name.starts_with(".warned.");
}

}  // namespace

OpenFile::OpenFile(const fs::path& path) : stream(path, std::ios::binary) {
  // NFS refreshes what it knows of a file when the file is opened.
  std::error_code error(stream ? 0 : errno, std::generic_category());
  if (!error) version.modified = fs::last_write_time(path, error).time_since_epoch().count();
  if (!error) version.size = fs::file_size(path, error);
  if (error) status = absl::UnavailableError(error.message());
}

Folder Scan(const fs::path& folder, const std::string& name_part) {
  Folder found;
  std::vector<fs::path> paths = PathsIn(folder, found.faults);
  std::erase_if(paths, [&](const fs::path& path) {
    return path.filename().string().find(name_part) == std::string::npos;
  });
  std::vector<absl::StatusOr<std::optional<RankFile>>> files(paths.size());
  ForEachInParallel(paths.size(), [&](size_t i) { files[i] = Identify(paths[i]); });

  ByTrainer by_trainer;
  for (size_t i = 0; i < paths.size(); ++i) {
    if (!files[i].ok()) {
      found.faults.push_back(fmt::format("{:?} is left out: {}", paths[i].string(),
                                         std::string(files[i].status().message())));
    } else if (std::optional<RankFile>& file = *files[i]) {
      // Of two copies, the longer is the later.
      RankFile& kept = by_trainer[{file->trainer->id(), file->attempt.rank}];
      if (file->version.size > kept.version.size) kept = *std::move(file);
    }
  }
  std::set<const RankFile*> corrected;
  for (auto& [trainer, file] : by_trainer) CorrectTimes(file, by_trainer, corrected);
  for (auto& [trainer, file] : by_trainer) found.files.push_back(std::move(file));
  NumberAttempts(found.files);
  return found;
}

absl::Status RemoveRun(const fs::path& folder, const std::string& run) {
  std::vector<std::string> faults;
  std::set<fs::path> parents;
  std::error_code error;
  for (const fs::path& path : PathsIn(folder, faults)) {
    const std::optional<RankFile> file = Identify(path).value_or(std::nullopt);
    if (!file || file->attempt.run != run) continue;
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
