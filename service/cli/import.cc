#include "service/cli/import.h"

#include <fmt/ostream.h>
#include <spdlog/spdlog.h>

#include "kernels/status_macros.h"
#include "service/cli/progress_bar.h"
#include "service/cli/stores.h"
#include "service/diagnosis/rules/checker.h"
#include "service/ingest/files/importer.h"
#include "service/ingest/tfdbg/events_file.h"
#include "service/ingest/tfdbg/importer.h"
#include "service/text/text.h"

namespace healthpill::cli {
namespace {

namespace fs = std::filesystem;

// Of TensorFlow's dumps.
class Progress {
 public:
  Progress(const tfdbg::Dumps& dumps, Terminal terminal) : terminal_(terminal), bar_(terminal) {
    for (const tfdbg::DumpFolder& folder : dumps.folders) {
      for (const tfdbg::DumpFile& file : folder.files) all_bytes_ += file.bytes + 1;
    }
  }

  void Advance(const tfdbg::DumpFile& file, const std::string& fault) {
    if (!fault.empty()) Skip(file.path, fault);
    whole_files_ += fault.empty() ? 1 : 0;
    bytes_ += file.bytes + 1;
    bar_.Show(static_cast<double>(bytes_) / static_cast<double>(all_bytes_));
  }

  void Skip(const fs::path& path, const std::string& fault) {
    bar_.Erase();
    fmt::print(terminal_.notes, "skipped {}: {}\n", ShellWord(path.string()), Printable(fault));
    ++skipped_;
  }

  int64_t whole_files() const { return whole_files_; }
  int64_t skipped() const { return skipped_; }

 private:
  Terminal terminal_;
  ProgressBar bar_;
  uintmax_t all_bytes_ = 0;
  uintmax_t bytes_ = 0;
  int64_t whole_files_ = 0;
  int64_t skipped_ = 0;
};

// The source's own name or --run, and then the way down from it, which may end in "rank3".
std::string RunPath(const ImportOptions& options, const fs::path& source,
                    const tfdbg::DumpFolder& dump) {
  const auto home = [](const fs::path& path) {
    return path.filename() == tfdbg::kEventsFolder ? path.parent_path() : path;
  };
  const fs::path top = home(fs::is_directory(source) ? source : source.parent_path());
  const fs::path below = home(dump.path).lexically_relative(top);
  const fs::path name = options.run.empty() ? top.filename() : fs::path(options.run);
  return below.string().starts_with('.') ? name : name / below;
}

int Conclude(const ImportOptions& options, int64_t read, int64_t skipped, Terminal terminal) {
  fmt::print(terminal.out, "Read {}{}. Next: healthpill diagnose {}\n", Counted(read, "file"),
             skipped > 0 ? fmt::format(", and skipped {}", skipped) : "", StoreFlag(options.store));
  return skipped > 0 ? 1 : 0;
}

absl::StatusOr<int> ImportRankFiles(const ImportOptions& options, files::Folder folder,
                                    Terminal terminal) {
  std::error_code error;
  if (!options.store.url && fs::equivalent(options.source, options.store.logdir, error)) {
    return absl::InvalidArgumentError(
        "every command reads the ranks' files in --logdir as they are; to copy them into a store, "
        "give another --logdir, or --store");
  }
  ProgressBar bar(terminal);
  const absl::StatusOr<std::vector<std::string>> incomplete = files::Import(
      folder.files, options.run, options.store, std::bind_front(&ProgressBar::Show, &bar));
  bar.Erase();
  HP_RETURN_IF_ERROR(incomplete.status());
  std::ranges::copy(*incomplete, std::back_inserter(folder.faults));
  for (const std::string& fault : folder.faults) terminal.notes << fault << '\n';
  return Conclude(options, std::ssize(folder.files) - std::ssize(*incomplete),
                  std::ssize(folder.faults), terminal);
}

absl::StatusOr<int> ImportDumps(const ImportOptions& options, const fs::path& source,
                                Terminal terminal) {
  HP_ASSIGN_OR_RETURN(const tfdbg::Dumps dumps, tfdbg::FindDumps(source));
  if (dumps.folders.empty()) {
    return absl::NotFoundError(
        fmt::format("{:?} has neither ranks' files, TensorFlow's dumps nor events.debugger.* files",
                    source.string()));
  }
  HP_ASSIGN_OR_RETURN(const auto engine, Engine::Create(options.engine));
  HP_ASSIGN_OR_RETURN(
      const auto writer,
      store::Writer::Open(options.store, {.before_commit = diagnosis::CheckRules(options.store)}));
  // That name serves where the path gives only a rank, such as "rank3".
  const tfdbg::Options replaying{.run = "dump", .replays = true};
  HP_ASSIGN_OR_RETURN(const auto roster, tfdbg::Roster::Create(replaying, *writer));
  debugger::Debugger debugger({});

  Progress progress(dumps, terminal);
  for (const fs::path& path : dumps.foreign)
    progress.Skip(path, "it is no file of TensorFlow's debugger");
  for (const tfdbg::DumpFolder& dump : dumps.folders) {
    tfdbg::Import(dump, RunPath(options, source, dump), {*engine, *writer, *roster, debugger},
                  std::bind_front(&Progress::Advance, &progress));
  }
  writer->CommitAndWait();
  if (writer->losses() > 0) {
    return absl::DataLossError("the store could not write; import again when it can");
  }
  return Conclude(options, progress.whole_files(), progress.skipped(), terminal);
}

}  // namespace

absl::StatusOr<int> Import(const ImportOptions& options, Terminal terminal) {
  spdlog::set_level(spdlog::level::err);  // Refusals are told here, with their files.
  fs::path source = fs::weakly_canonical(fs::absolute(options.source));
  if (!source.has_filename()) source = source.parent_path();
  files::Folder folder = files::Scan(source);
  if (!folder.files.empty()) return ImportRankFiles(options, std::move(folder), terminal);
  for (const std::string& fault : folder.faults) terminal.notes << fault << '\n';
  if (options.store.url) {
    return absl::NotFoundError(fmt::format(
        "{:?} has no ranks' files, and only those can be imported with --store", source.string()));
  }
  return ImportDumps(options, source, terminal);
}

}  // namespace healthpill::cli
