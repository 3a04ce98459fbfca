#include "service/cli/runs.h"

#include <fmt/ostream.h>

#include <algorithm>
#include <map>

#include "kernels/status_macros.h"
#include "service/cli/stores.h"
#include "service/diagnosis/report/terminal.h"
#include "service/model/trainer_facts.h"
#include "service/text/text.h"

namespace healthpill::cli {
namespace {

constexpr size_t kMostRejectsListed = 20;  // For each attempt.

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
         ToText(diagnosis::MissingDataLines(attempt.drops, attempt.gap, attempt.thinned_steps))) {
      fmt::print(terminal.out, "      {}\n", line);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PrintRuns(const store::Location& location, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(const auto readers, store::OpenReaders(WithRankFiles(location, terminal)));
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

}  // namespace healthpill::cli
