#include "service/cli/runs.h"

#include <fmt/chrono.h>
#include <fmt/ostream.h>

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "kernels/status_macros.h"
#include "service/analysis/diagnosis.h"
#include "service/cli/text.h"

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
absl::StatusOr<std::string> ResolveRun(const std::vector<store::StoredAttempt>& attempts,
                                       const std::string& typed) {
  std::set<std::string> names;
  for (const auto& attempt : attempts) names.insert(attempt.run);
  if (names.contains(typed)) return typed;
  std::vector<std::string> alike;
  for (const std::string& name : names) {
    if (absl::EqualsIgnoreCase(name, absl::StripAsciiWhitespace(typed))) alike.push_back(name);
  }
  if (alike.size() == 1) return alike[0];
  if (alike.empty()) alike.assign(names.begin(), names.end());
  return absl::NotFoundError(fmt::format("there is no run {:?}; give --run one of {}", typed,
                                         Abridged(alike, kMostRunsNamed, ShellWord)));
}

}  // namespace

absl::Status PrintRuns(const std::filesystem::path& logdir, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(store::Reader reader, store::Reader::Open(logdir));
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredAttempt> attempts, reader.Attempts());
  if (attempts.empty()) {
    terminal.notes << "No trainer has sent anything yet.\n";
    return absl::OkStatus();
  }
  std::map<std::string, int64_t> last_writes;
  for (const auto& attempt : attempts) {
    last_writes[attempt.run] = std::max(last_writes[attempt.run], attempt.last_write_us);
  }
  std::stable_sort(attempts.begin(), attempts.end(), [&](const auto& a, const auto& b) {
    return last_writes[a.run] < last_writes[b.run];
  });

  constexpr std::string_view kRow = "{:>4} {:>7} {:>7} {:>15} {:>10} {:>10}  {:19}  {}\n";
  fmt::print(terminal.out, kRow, "rank", "attempt", "steps", "numbered", "records", "non-finite",
             "last write", "run");
  for (const store::StoredAttempt& attempt : attempts) {
    HP_ASSIGN_OR_RETURN(const std::vector<store::StoredStep> steps, reader.Steps(attempt));
    int64_t records = 0;
    int64_t bad_records = 0;
    for (const store::StoredStep& step : steps) {
      records += step.records;
      bad_records += step.bad_records;
    }
    fmt::print(
        terminal.out, kRow, attempt.rank, attempt.number, steps.size(),
        steps.empty() ? "" : fmt::format("{}..{}", steps.front().number, steps.back().number),
        records, bad_records,
        fmt::format("{:%F %T}", fmt::localtime(attempt.last_write_us / 1'000'000)),
        Printable(attempt.run));
    HP_ASSIGN_OR_RETURN(const std::vector<store::RejectGroup> rejects, reader.Rejects(attempt));
    PrintRejects(rejects, terminal.out);
    if (attempt.drops.records > 0) {
      fmt::print(terminal.out, "      the trainer dropped {} of {}\n",
                 Counted(attempt.drops.records, "record"), Counted(attempt.drops.steps, "step"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<store::StoredAttempt>> AttemptsOfRun(
    const std::vector<store::StoredAttempt>& attempts, const std::string& run) {
  if (attempts.empty()) return absl::NotFoundError("no trainer has sent anything yet");
  std::string name = analysis::LastWritten(attempts).run;
  if (!run.empty()) {
    HP_ASSIGN_OR_RETURN(name, ResolveRun(attempts, run));
  }
  std::vector<store::StoredAttempt> found;
  std::copy_if(attempts.begin(), attempts.end(), std::back_inserter(found),
               [&](const auto& attempt) { return attempt.run == name; });
  return found;
}

}  // namespace healthpill::cli
