#include "service/cli/stores.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "kernels/status_macros.h"
#include "service/cli/runs.h"
#include "service/diagnosis/attempts.h"
#include "service/ingest/files/index.h"
#include "service/text/text.h"

namespace healthpill::cli {

absl::StatusOr<store::Location> Indexed(store::Location location, const std::string& run,
                                        Terminal terminal) {
  if (location.url) return location;
  const files::Folder folder = files::Scan(location.logdir);
  for (const std::string& fault : folder.faults) terminal.notes << "healthpill: " << fault << '\n';
  if (!folder.files.empty()) {
    location.index = files::IndexOf(location.logdir);
    // A server would log each attempt as it begins.
    spdlog::set_level(std::max(spdlog::get_level(), spdlog::level::warn));
  }
  HP_RETURN_IF_ERROR(files::UpdateIndex(location.logdir, folder.files, run));
  return location;
}

absl::StatusOr<OpenedRun> OpenRun(const store::Location& location, const std::string& run,
                                  Terminal terminal, std::optional<int64_t> attempt) {
  HP_ASSIGN_OR_RETURN(const store::Location indexed, Indexed(location, run, terminal));
  OpenedRun opened;
  HP_ASSIGN_OR_RETURN(opened.reader, store::OpenReaderOfRun(indexed, run));
  HP_ASSIGN_OR_RETURN(opened.attempts, AttemptsOfRun(*opened.reader, run));
  HP_ASSIGN_OR_RETURN(opened.attempts, diagnosis::AsOfAttempt(std::move(opened.attempts), attempt));
  return opened;
}

std::string StoreFlag(const store::Location& location) {
  return (location.url ? "--store " : "--logdir ") + ShellWord(location.ToString());
}

}  // namespace healthpill::cli
