#include "service/recorder/rank_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "kernels/status_macros.h"
#include "service/recorder/file_layout.h"
#include "service/recorder/frame.h"
#include "service/recorder/threads.h"

namespace healthpill::recorder {
namespace {

namespace fs = std::filesystem;

constexpr Seconds kRetryPause{2};
constexpr Seconds kHeartbeat{29};  // Readers count on a frame in every thirty seconds.
constexpr Seconds kPublishPause{5};
constexpr size_t kMostEarlierFiles = 8;

absl::Status CannotBe(const char* done, std::error_code error = {errno, std::generic_category()}) {
  return absl::UnavailableError("cannot be " + std::string(done) + " (" + error.message() + ")");
}

// The ids and sizes of the latest files beside this one whose names differ only in the id.
std::vector<std::pair<std::string, uint64_t>> EarlierFiles(const fs::path& path,
                                                           const std::string& id) {
  const std::string stem = path.stem();
  const std::string prefix = stem.substr(0, stem.rfind(id));
  std::vector<std::tuple<fs::file_time_type, std::string, uint64_t>> found;
  std::error_code error;
  for (fs::directory_iterator each(path.parent_path(), error), end; !error && each != end;
       each.increment(error)) {
    const std::string other = each->path().stem();
    if (each->path().extension() != path.extension() || !other.starts_with(prefix)) continue;
    std::error_code ignored;
    found.emplace_back(each->last_write_time(ignored), other.substr(prefix.size()),
                       each->file_size(ignored));
  }
  std::ranges::sort(found, std::greater());
  found.resize(std::min(found.size(), kMostEarlierFiles));
  std::vector<std::pair<std::string, uint64_t>> files;
  for (const auto& [time, its_id, size] : found) {
    if (std::ranges::all_of(its_id, absl::ascii_isalnum)) files.emplace_back(its_id, size);
  }
  return files;
}

// A file that is open for writing, and that only grows by whole frames.
class OpenFile {
 public:
  explicit OpenFile(const fs::path& path)
      : descriptor_(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() {
    if (is_open()) close(descriptor_);
  }

  bool is_open() const { return descriptor_ >= 0; }

  // A file that was only moved is still written to. NFS renames a file that is removed while open.
  bool WasRemoved() const {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0) return errno == ESTALE;
    std::error_code error;
    const fs::path now = fs::read_symlink(fmt::format("/proc/self/fd/{}", descriptor_), error);
    return status.st_nlink == 0 || now.filename().native().starts_with(".nfs");
  }

  // What fails is taken back.
  absl::Status Append(std::string_view frames) {
    absl::Status status = WriteAt(size_, frames);
    if (status.ok()) status = Publish(/*is_due=*/Clock::now() - published_at_ >= kPublishPause);
    if (status.ok()) {
      size_ += std::ssize(frames);
    } else {
      std::ignore = ftruncate(descriptor_, size_);
    }
    return status;
  }

  // This takes no more room on the disk.
  absl::Status WriteOver(off_t offset, std::string_view frame) {
    HP_RETURN_IF_ERROR(WriteAt(offset, frame));
    return Publish(/*is_due=*/true);
  }

 private:
  absl::Status WriteAt(off_t offset, std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
      if (written < 0 && errno == EINTR) continue;
      if (written < 0) return CannotBe("written");
      bytes.remove_prefix(written);
      offset += written;
    }
    return absl::OkStatus();
  }

  // Any close has NFS send what it has cached, and report a full disk.
  absl::Status Publish(bool is_due) {
    if (!is_due) return absl::OkStatus();
    const int copy = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
    if (copy < 0 || close(copy) != 0) return CannotBe("written");
    published_at_ = Clock::now();
    return absl::OkStatus();
  }

  const int descriptor_;
  off_t size_ = 0;  // Of its whole frames.
  Clock::time_point published_at_ = Clock::now() - std::chrono::hours(1);
};

class Writer {
 public:
  Writer(fs::path path, Trainer trainer, Link& link)
      : path_(std::move(path)), trainer_(std::move(trainer)), link_(link) {}

  void WriteUntilStopped() {
    trainer_.earlier_files = EarlierFiles(path_, trainer_.id);
    absl::Status status = KeepWriting();
    while (!status.ok()) {
      WriteStatus(status);
      if (!link_.NoteFailure(std::string(status.message()), kRetryPause)) break;
      status = KeepWriting();
    }
    WriteStatus(status);
  }

 private:
  // Of a status: how many losses it has, whether it closes, and the step of its failure.
  using Gist = std::tuple<size_t, bool, std::optional<int64_t>>;

  // Succeeds when the link is stopped.
  absl::Status KeepWriting() try {
    while (true) {
      if (!file_) HP_RETURN_IF_ERROR(Create());
      if (!unwritten_) {
        const std::optional<Shipment> shipment = link_.AwaitShipment(kHeartbeat);
        if (!shipment) return absl::OkStatus();
        unwritten_ = layout_->Append(*shipment);
      }
      const absl::Status appended = file_->Append(*unwritten_);
      if (file_->WasRemoved()) {
        file_.reset();
        unwritten_.reset();
        was_removed_ = true;
        link_.NoteTrouble("was removed, and is begun again");
        continue;
      }
      HP_RETURN_IF_ERROR(appended);
      unwritten_.reset();
      WriteStatus(absl::OkStatus());
      link_.Acknowledge();
    }
  } catch (const std::bad_alloc&) {  // On this thread it would end the trainer.
    if (layout_) layout_->StopListing();
    return CannotBe("written", std::make_error_code(std::errc::not_enough_memory));
  }

  absl::Status Create() {
    std::error_code error;
    fs::create_directories(path_.parent_path(), error);
    if (error) return CannotBe("created", error);
    auto file = std::make_unique<OpenFile>(path_);
    if (!file->is_open()) return CannotBe("created");
    layout_.emplace(trainer_);
    HP_RETURN_IF_ERROR(file->Append(layout_->Begin()));
    file_ = std::move(file);
    written_ = {};
    link_.NoteConnected();
    return absl::OkStatus();
  }

  // If this fails too, there is nowhere left to say so.
  void WriteStatus(const absl::Status& trouble) try {
    const LastWord word = link_.last_word();
    std::vector<std::string> losses;
    const auto add_loss = [&](std::string_view fault, std::string_view which) {
      losses.push_back(
          fmt::format("the file of rank {} {}, so it lacks {} steps", trainer_.rank, fault, which));
    };
    if (was_removed_) add_loss("was removed", "the earlier");
    if (!trouble.ok()) add_loss(std::string(trouble.message()), "the latest");
    // In trouble, this frame is the heartbeat too.
    const Gist gist(losses.size(), word.is_closing,
                    word.failure ? std::optional(word.failure->origin.step) : std::nullopt);
    if (!file_ || (std::exchange(written_, gist) == gist && trouble.ok())) return;
    file_->WriteOver(layout_->status_offset(), FileLayout::StatusFrame(word, losses)).IgnoreError();
  } catch (const std::bad_alloc&) {
    written_ = {};
  }

  const fs::path path_;
  Trainer trainer_;
  Link& link_;
  std::unique_ptr<OpenFile> file_;
  std::optional<FileLayout> layout_;
  std::optional<std::string> unwritten_;  // Of the shipment that is in flight.
  bool was_removed_ = false;
  Gist written_;
};

}  // namespace

std::shared_future<void> StartRankFile(fs::path path, const Trainer& trainer,
                                       std::shared_ptr<Link> link) {
  const auto closing = std::make_shared<std::promise<void>>();
  std::shared_future<void> closed = closing->get_future();
  auto write = [path = std::move(path), trainer = InThisProcess(trainer), link = std::move(link),
                closing] {
    Writer(path, trainer, *link).WriteUntilStopped();
    closing->set_value();
  };
  StartThread("healthpill-file", std::move(write)).detach();
  return closed;
}

}  // namespace healthpill::recorder
