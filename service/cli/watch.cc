#include "service/cli/watch.h"

#include <fmt/ostream.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <map>
#include <nlohmann/json.hpp>

#include "kernels/status_macros.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/cli/child.h"
#include "service/cli/diagnose.h"
#include "service/ingest/files/folder.h"
#include "service/model/fingerprint.h"
#include "service/model/json.h"
#include "service/server/files.h"
#include "service/text/text.h"

asm(R"(
  .pushsection .rodata
kSiteCustomize:
  .incbin "sitecustomize.py"
  .byte 0
  .popsection
)");
// NOLINTNEXTLINE(modernize-avoid-c-arrays)
extern "C" [[gnu::visibility("hidden")]] const char kSiteCustomize[];

namespace healthpill::cli {
namespace {

// A stalled logdir must not hold the job's allocation.
constexpr std::chrono::seconds kLongestScan{15};
constexpr std::chrono::seconds kLongestReport{120};

// In the logdir, since that is the one folder that all the job's machines are known to see. Many
// nodes may write it at once.
absl::StatusOr<std::filesystem::path> WriteSiteCustomize(const std::filesystem::path& logdir,
                                                         const std::string& id) {
  const std::string text = kSiteCustomize;
  std::filesystem::path folder =
      logdir / fmt::format(".site-{:08x}", Fingerprint(text, geteuid()) >> 32);
  if (folder.string().find(':') != std::string::npos) {
    return absl::InvalidArgumentError("PYTHONPATH cannot hold a --logdir with a colon in its path");
  }
  const std::filesystem::path file = folder / "sitecustomize.py";
  if (server::ReadFile(file).value_or("") == text) return folder;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  const absl::Status written = server::WriteFile(folder / id, text);
  if (written.ok()) std::filesystem::rename(folder / id, file, error);
  if (written.ok() && !error) return folder;
  return absl::PermissionDeniedError(
      fmt::format("cannot write to {:?}: {}; pick another folder with --logdir", logdir.string(),
                  error ? error.message() : std::string(written.message())));
}

// The arguments of `healthpill.watch`. Defaults that only PyTorch has are left to the package.
Json ArgumentsFor(const WatchOptions& options) {
  Json arguments = {
      {"every", options.every}, {"send_every", options.send_every}, {"include", options.include}};
  if (!options.detail.empty()) arguments["detail"] = options.detail;
  if (!options.ops) arguments["ops"] = false;
  return arguments;
}

std::map<std::string, std::string> VariablesFor(const WatchOptions& options,
                                                const std::filesystem::path& logdir,
                                                const std::filesystem::path& site,
                                                const std::string& id) {
  const char* path = secure_getenv("PYTHONPATH");
  std::map<std::string, std::string> variables = {
      {"PYTHONPATH",
       site.string() + (path != nullptr && *path != '\0' ? ":" + std::string(path) : "")},
      {"HEALTHPILL_LOGDIR", logdir},
      {"HEALTHPILL_RUN", options.run},
      {"HEALTHPILL_ON_FAILURE", options.on_failure},
      {"HEALTHPILL_SAVE_BYTES", options.save_bytes},
      {"HEALTHPILL_WATCH_ID", id},
      {"HEALTHPILL_WATCH_START", LocalTime("%Y%m%d-%H%M%S", NowInMicroseconds())},
      {"HEALTHPILL_WATCH_OPTIONS", Dump(ArgumentsFor(options))}};
  std::erase_if(variables, [](const auto& variable) { return variable.second.empty(); });
  return variables;
}

// Each node or task may have a `watch` of its own, and the one with rank 0 speaks for all. The
// others read no files but their own, which have `id` in their names.
std::vector<std::string> FindRunsToReport(const WatchOptions& options, const std::string& id,
                                          Terminal terminal) {
  std::vector<files::RankFile> own = files::Scan(options.logdir, id).files;
  std::ranges::stable_sort(own, {}, [](const auto& file) { return file.attempt.first_write_us; });
  if (own.empty()) {
    terminal.notes << "healthpill: saw no training. It watches a PyTorch model that gets "
                      "gradients, and Keras's fit, in a Python that has the healthpill package and "
                      "heeds PYTHONPATH.\n";
  }
  std::vector<std::string> runs;
  for (const files::RankFile& file : own) {
    const bool speaks = file.attempt.rank == 0 || file.trainer->ranks() <= 1;
    if (speaks && std::ranges::count(runs, file.attempt.run) == 0) runs.push_back(file.attempt.run);
  }
  return runs;
}

void Report(const WatchOptions& options, const std::vector<std::string>& runs, Terminal terminal) {
  for (const std::string& run : runs) {
    const Terminal on_notes{terminal.notes, terminal.notes, terminal.colour && terminal.interactive,
                            terminal.interactive, terminal.interactive};
    const absl::Status status = PrintDiagnosis({{options.logdir}, run}, on_notes).status();
    if (!status.ok()) terminal.notes << "healthpill: " << status.message() << '\n';
  }
}

}  // namespace

absl::StatusOr<int> Watch(const WatchOptions& options, Terminal terminal) {
  const std::filesystem::path logdir = std::filesystem::absolute(options.logdir).lexically_normal();
  const std::string name = UniqueRunName("");
  const std::string id = name.substr(name.rfind('-') + 1);
  HP_ASSIGN_OR_RETURN(const std::filesystem::path site, WriteSiteCustomize(logdir, id));
  HP_ASSIGN_OR_RETURN(const int wait_status,
                      RunChild(options.command, VariablesFor(options, logdir, site, id)));
  const auto within = [&](std::chrono::seconds limit, auto work) {
    auto result = std::async(std::launch::async, work);
    if (result.wait_for(limit) == std::future_status::ready) return result.get();
    fmt::print(terminal.notes,
               "healthpill: the logdir could not be read in {} seconds, so there is no verdict. "
               "See: healthpill diagnose --logdir {}\n",
               limit.count(), ShellWord(options.logdir.string()));
    terminal.notes.flush();
    _exit(EndLikeChild(wait_status));  // A thread that waits for a disk cannot be joined.
  };
  const std::vector<std::string> runs =
      within(kLongestScan, [&] { return FindRunsToReport(options, id, terminal); });
  within(kLongestReport, [&] { Report(options, runs, terminal); });
  terminal.notes.flush();
  return EndLikeChild(wait_status);
}

}  // namespace healthpill::cli
