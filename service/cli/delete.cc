#include "service/cli/delete.h"

#include <fmt/ostream.h>

#include <algorithm>
#include <set>
#include <vector>

#include "kernels/status_macros.h"
#include "service/cli/stores.h"
#include "service/ingest/files/folder.h"
#include "service/text/text.h"

namespace healthpill::cli {

absl::Status DeleteRun(const DeleteOptions& options, Terminal terminal) {
  if (options.run.empty()) return absl::InvalidArgumentError("the run's name is empty");
  const store::Location& location = options.store;
  std::vector<files::RankFile> rank_files;
  if (!location.url) rank_files = files::Scan(location.logdir).files;
  const absl::StatusOr<std::unique_ptr<store::Reader>> reader = store::OpenReader(location);
  std::vector<store::StoredAttempt> attempts;
  if (rank_files.empty() || !absl::IsNotFound(reader.status())) {
    HP_RETURN_IF_ERROR(reader.status());
    HP_ASSIGN_OR_RETURN(attempts, (*reader)->Attempts());
  }

  std::set<std::string> names;
  for (const files::RankFile& file : rank_files) names.insert(file.attempt.run);
  for (const Attempt& attempt : attempts) names.insert(attempt.run);
  HP_ASSIGN_OR_RETURN(const std::string run, ResolveRun(names, options.run));
  const auto run_of = [](const files::RankFile& file) { return file.attempt.run; };
  if (const int64_t count = std::ranges::count(rank_files, run, run_of); count > 0) {
    HP_RETURN_IF_ERROR(files::RemoveRun(location.logdir, run));
    fmt::print(terminal.out, "Deleted run {}: the files of {}.\n", Printable(run),
               Counted(count, "trainer"));
  }
  std::erase_if(attempts, [&](const Attempt& attempt) { return attempt.run != run; });
  if (attempts.empty()) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(const int64_t records, (*reader)->CountRecords(attempts));
  HP_RETURN_IF_ERROR(store::DeleteRun(location, attempts));
  fmt::print(terminal.out, "Deleted run {}: {} of {}.\n", Printable(run),
             Counted(records, "record"), Counted(std::ssize(attempts), "trainer"));
  return absl::OkStatus();
}

}  // namespace healthpill::cli
