#include "service/ingest/files/index.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "kernels/status_macros.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/files/frames.h"
#include "service/ingest/files/replayer.h"
#include "service/store/fingerprint.h"

namespace healthpill::files {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Cursor, offset, time_us, state, damage)

namespace {

namespace fs = std::filesystem;

// What the index knows of one file. Its own file has this as a line of JSON, and then the memory of
// the rules.
struct Bookmark {
  uint64_t size = 0;
  int64_t modified = 0;
  Cursor cursor;
  bool had_read_error = false;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Bookmark, size, modified, cursor, had_read_error)

std::string Rest(std::istream& file) {
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

// Holds the index's lock.
class Update {
 public:
  static absl::StatusOr<Update> Begin(const fs::path& logdir) {
    HP_ASSIGN_OR_RETURN(store::LogdirLock lock, LockIndex(logdir));
    return Update(IndexOf(logdir), std::move(lock));
  }

  // Removes each run that its files, as they are now, would not have given.
  absl::Status RemoveStaleRuns(std::span<const RankFile> files) {
    auto reader = store::OpenReader({index_});
    if (absl::IsNotFound(reader.status())) return absl::OkStatus();
    HP_RETURN_IF_ERROR(reader.status());
    HP_ASSIGN_OR_RETURN(const std::vector<store::StoredAttempt> attempts, (*reader)->Attempts());
    std::map<std::pair<std::string, int64_t>, std::vector<const RankFile*>> by_rank;
    for (const RankFile& file : files) by_rank[{file.run, file.rank}].push_back(&file);
    for (const store::AttemptSpan of_run : store::SplitByRun(attempts)) {
      std::vector<const RankFile*> matched;
      for (const store::StoredAttempt& attempt : of_run) {
        const std::vector<const RankFile*>& of_rank = by_rank[{attempt.run, attempt.rank}];
        if (attempt.number >= std::ssize(of_rank)) break;
        const RankFile& file = *of_rank[attempt.number];
        if (native::SenderOf(*file.trainer) != attempt.sender || MustBeReadAgain(file)) break;
        matched.push_back(&file);
      }
      if (matched.size() == of_run.size()) {
        indexed_.insert(matched.begin(), matched.end());
      } else {
        HP_RETURN_IF_ERROR(store::DeleteRun({index_}, of_run));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Read(const RankFile& file) {
    std::ifstream saved;
    if (indexed_.contains(&file)) saved.open(BookmarkPath(file), std::ios::binary);
    Bookmark bookmark = Parse(saved);
    const bool has_stopped =
        bookmark.cursor.state == TrainerState::kRunning && IsGone(*file.trainer, bookmark.cursor);
    const bool is_same_size = bookmark.size == file.size;
    if (is_same_size && bookmark.modified == file.modified && !has_stopped) return absl::OkStatus();
    // With no memory, it is read again from its start.
    std::string memory = is_same_size && bookmark.modified != file.modified ? "" : Rest(saved);

    if (!replayer_) {
      HP_ASSIGN_OR_RETURN(replayer_, Replayer::Open({index_}));
    }
    absl::Status status = replayer_->Replay(file, bookmark.cursor, memory);
    if (replayer_->cannot_write()) return status;
    if (!status.ok()) spdlog::warn("{:?}: {}", file.path.string(), std::string(status.message()));
    // If this is not written, the older bookmark serves as well.
    const fs::path draft = index_ / "draft";
    std::ofstream out(draft, std::ios::binary);
    out << nlohmann::json(
               Bookmark{file.size, file.modified, bookmark.cursor, absl::IsUnavailable(status)})
        << '\n'
        << memory;
    std::error_code error;
    if (out.flush()) fs::rename(draft, BookmarkPath(file), error);
    return absl::OkStatus();
  }

 private:
  Update(fs::path index, store::LogdirLock lock)
      : index_(std::move(index)), lock_(std::move(lock)) {}

  fs::path BookmarkPath(const RankFile& file) const {
    return index_ / fmt::format("{:016x}.bookmark", store::Fingerprint(file.id, file.rank));
  }

  static Bookmark Parse(std::istream& saved) {
    std::string line;
    std::getline(saved, line);
    const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    return json.is_object() ? json.get<Bookmark>() : Bookmark();
  }

  // Whether it has lost bytes that were read, or has a frame where it had damage. A reader on NFS
  // may see a hole that is filled in later, or an error that passes.
  bool MustBeReadAgain(const RankFile& file) const {
    std::ifstream saved(BookmarkPath(file), std::ios::binary);
    const Bookmark bookmark = Parse(saved);
    if (bookmark.had_read_error) return true;
    if (bookmark.size == file.size && bookmark.modified == file.modified) return false;
    if (file.size < bookmark.cursor.offset) return true;
    std::ifstream bytes(file.path, std::ios::binary);
    FrameReader frames(bytes, file.size);
    v1::Batch batch;
    return std::ranges::any_of(bookmark.cursor.damage, [&](uint64_t offset) {
      const absl::StatusOr<Piece> piece = frames.Read(offset, batch);
      return piece.ok() && piece->kind == Piece::Kind::kBatch;
    });
  }

  fs::path index_;
  store::LogdirLock lock_;
  std::set<const RankFile*> indexed_;
  std::unique_ptr<Replayer> replayer_;  // Opened when first needed.
};

absl::Status UpdateOrFail(const fs::path& logdir, std::span<const RankFile> files,
                          const std::string& run) {
  HP_ASSIGN_OR_RETURN(Update update, Update::Begin(logdir));
  HP_RETURN_IF_ERROR(update.RemoveStaleRuns(files));
  const bool reads_all = std::ranges::find(files, run, &RankFile::run) == files.end();
  for (const RankFile& file : files) {
    if (reads_all || file.run == run) HP_RETURN_IF_ERROR(update.Read(file));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status UpdateIndex(const fs::path& logdir, std::span<const RankFile> files,
                         const std::string& run) {
  if (files.empty()) {
    RemoveIndex(logdir);
    return absl::OkStatus();
  }
  absl::Status status = UpdateOrFail(logdir, files, run);
  if (status.ok()) return status;
  return absl::UnavailableError(
      fmt::format("cannot index the ranks' files in {:?}: {}; set TMPDIR to a local disk with room",
                  IndexRoot().string(), std::string(status.message())));
}

}  // namespace healthpill::files
