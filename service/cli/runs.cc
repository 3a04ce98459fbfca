#include "service/cli/runs.h"

#include <fmt/ostream.h>

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "kernels/status_macros.h"
#include "service/cli/stores.h"
#include "service/diagnosis/diagnosis.h"
#include "service/diagnosis/report/terminal.h"
#include "service/ingest/files/folder.h"
#include "service/model/trainer_facts.h"
#include "service/text/text.h"

namespace healthpill::cli {
namespace {

constexpr size_t kMostRejectsListed = 20;  // For each attempt.
constexpr size_t kMostRunsNamed = 10;

void PrintRejects(const std::vector<store::RejectGroup>& groups, std::ostream& out) {
  for (size_t i = 0; i < std::min(groups.size(), kMostRejectsListed); ++i) {
    const Reject& reject = groups[i].first;
    fmt::print(out, "      no record{}{}{}: {}\n",
               reject.tensor.empty() ? "" : " for " + Printable(reject.tensor),
               groups[i].count > 1 ? fmt::format(", {} times, first", groups[i].count) : "",
               reject.step ? fmt::format(" at step {}", *reject.step) : "",
               Printable(reject.reason));
  }
  if (groups.size() > kMostRejectsListed) {
    fmt::print(out, "      and {} more\n", groups.size() - kMostRejectsListed);
  }
}

// The name as it is stored, from one that may differ in case.
absl::StatusOr<std::string> ResolveRun(const std::set<std::string>& names,
                                       const std::string& typed) {
  std::vector<std::string> alike;
  for (const std::string& name : names) {
    if (absl::EqualsIgnoreCase(name, absl::StripAsciiWhitespace(typed))) alike.push_back(name);
  }
  if (alike.size() == 1) return alike[0];
  if (alike.empty()) alike.assign(names.begin(), names.end());
  return absl::NotFoundError(fmt::format("there is no run {:?}; name one of {}", typed,
                                         Abridged(alike, kMostRunsNamed, ShellWord)));
}

constexpr std::string_view kAttemptRow = "{:>4} {:>7} {:>7} {:>15} {:>10} {:>10}  {:19}  {}\n";

absl::Status PrintAttempts(store::Reader& reader, std::vector<store::StoredAttempt> attempts,
                           Terminal terminal) {
  std::map<std::string, int64_t> last_writes;
  for (const auto& attempt : attempts) {
    last_writes[attempt.run] = std::max(last_writes[attempt.run], attempt.last_write_us);
  }
  std::stable_sort(attempts.begin(), attempts.end(), [&](const auto& a, const auto& b) {
    return last_writes[a.run] < last_writes[b.run];
  });

  HP_ASSIGN_OR_RETURN(const auto digests, reader.Digests(attempts, {}, store::Reader::kOnePart));
  HP_ASSIGN_OR_RETURN(const auto facts, reader.Facts(attempts));
  HP_ASSIGN_OR_RETURN(const auto rejects, reader.Rejects(attempts));

  for (size_t i = 0; i < attempts.size(); ++i) {
    const store::StoredAttempt& attempt = attempts[i];
    const store::Digest all = digests[i].empty() ? store::Digest() : digests[i][0];
    fmt::print(terminal.out, kAttemptRow, attempt.rank, attempt.number, all.steps,
               all.steps == 0 ? "" : fmt::format("{}..{}", all.numbers.first, all.numbers.last),
               all.records, all.bad_records, LocalTime("%F %T", attempt.last_write_us),
               Printable(attempt.run));
    if (TrainerFacts::From(facts[i]).state == TrainerState::kStopped) {
      terminal.out << "      stopped without closing\n";
    }
    PrintRejects(rejects[i], terminal.out);
    for (const Fact& fact : facts[i]) {
      if (fact.kind != Fact::kBlindSpot) continue;
      fmt::print(terminal.out, "      blind spot: {}\n", Printable(fact.subject));
    }
    for (const std::string& line :
         ToText(diagnosis::LossLines(attempt.drops, attempt.gap, attempt.thinned_steps))) {
      fmt::print(terminal.out, "      {}\n", line);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PrintRuns(const store::Location& location, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(const store::Location indexed, Indexed(location, "", terminal));
  HP_ASSIGN_OR_RETURN(const auto readers, store::OpenReaders(indexed));
  bool any = false;
  for (const auto& reader : readers) {
    HP_ASSIGN_OR_RETURN(std::vector<store::StoredAttempt> attempts, reader->Attempts());
    if (attempts.empty()) continue;
    if (!std::exchange(any, true)) {
      fmt::print(terminal.out, kAttemptRow, "rank", "attempt", "steps", "numbered", "records",
                 "non-finite", "last write", "run");
    }
    HP_RETURN_IF_ERROR(PrintAttempts(*reader, std::move(attempts), terminal));
  }
  if (!any) terminal.notes << "No trainer has sent anything yet.\n";
  return absl::OkStatus();
}

absl::Status DeleteRun(const DeleteOptions& options, Terminal terminal) {
  if (options.run.empty()) return absl::InvalidArgumentError("the run's name is empty");
  const store::Location& location = options.store;
  const std::vector<files::RankFile> rank_files =
      location.url ? std::vector<files::RankFile>() : files::Scan(location.logdir).files;
  std::set<std::string> names;
  for (const files::RankFile& file : rank_files) names.insert(file.run);
  const auto in_files = names.contains(options.run) ? options.run : ResolveRun(names, options.run);
  if (in_files.ok()) {
    HP_RETURN_IF_ERROR(files::RemoveRun(location.logdir, *in_files));
    const int64_t count = std::ranges::count(rank_files, *in_files, &files::RankFile::run);
    fmt::print(terminal.out, "Deleted run {}: the files of {}.\n", Printable(*in_files),
               Counted(count, "trainer"));
    return absl::OkStatus();
  }
  absl::StatusOr<std::unique_ptr<store::Reader>> opened = store::OpenReader(location);
  if (absl::IsNotFound(opened.status()) && !names.empty()) return in_files.status();
  HP_ASSIGN_OR_RETURN(const auto reader, std::move(opened));
  HP_ASSIGN_OR_RETURN(const auto attempts, AttemptsOfRun(*reader, options.run));
  HP_ASSIGN_OR_RETURN(const int64_t records, reader->CountRecords(attempts));
  HP_RETURN_IF_ERROR(store::DeleteRun(location, attempts));
  fmt::print(terminal.out, "Deleted run {}: {} of {}.\n", Printable(attempts[0].run),
             Counted(records, "record"), Counted(std::ssize(attempts), "trainer"));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<store::StoredAttempt>> AttemptsOfRun(store::Reader& reader,
                                                                const std::string& run) {
  if (!run.empty()) {
    HP_ASSIGN_OR_RETURN(std::vector<store::StoredAttempt> exact, reader.AttemptsOf(run));
    if (!exact.empty()) return exact;
  }
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredAttempt> attempts, reader.Attempts());
  if (attempts.empty()) return absl::NotFoundError("no trainer has sent anything yet");
  std::set<std::string> names;
  for (const Attempt& attempt : attempts) names.insert(attempt.run);
  HP_ASSIGN_OR_RETURN(const std::string name,
                      run.empty() ? diagnosis::LastWritten(attempts).run : ResolveRun(names, run));
  std::erase_if(attempts, [&](const Attempt& attempt) { return attempt.run != name; });
  return attempts;
}

}  // namespace healthpill::cli
