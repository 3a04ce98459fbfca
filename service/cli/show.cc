#include "service/cli/show.h"

#include <fmt/ostream.h>

#include <algorithm>
#include <functional>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "kernels/status_macros.h"
#include "service/cli/stores.h"
#include "service/diagnosis/diagnosis.h"
#include "service/diagnosis/report/terminal.h"
#include "service/diagnosis/tensor.h"
#include "service/text/text.h"

namespace healthpill::cli {
namespace {

constexpr size_t kSparklineCells = 60;
constexpr size_t kRows = 12;
constexpr size_t kMostNeighbours = 8;

// The name as it is stored, from one that may lack its slot or differ in case.
absl::StatusOr<std::string> Resolve(const store::Tensors& tensors, const std::string& typed) {
  std::set<std::string> names;
  for (const auto& [id, tensor] : tensors) names.insert(tensor.tensor);
  if (names.contains(typed)) return typed;
  const auto lower = [](std::string_view text) { return absl::AsciiStrToLower(std::string(text)); };
  const std::string wanted = lower(std::string(absl::StripAsciiWhitespace(typed)));
  std::vector<std::string> same;
  std::vector<std::string> similar;
  for (const std::string& name : names) {
    if (lower(name) == wanted || lower(WithoutSlot(name)) == wanted) same.push_back(name);
    if (absl::StrContains(lower(name), wanted)) similar.push_back(name);
  }
  if (same.size() == 1) return same[0];
  const std::vector<std::string>& candidates = same.empty() ? similar : same;
  if (candidates.empty()) {
    return absl::NotFoundError(
        fmt::format("there is no tensor {:?}; `healthpill pills` lists them", typed));
  }
  return absl::NotFoundError(fmt::format("{:?} names no single tensor; you may mean {}", typed,
                                         Abridged(candidates, kMostNeighbours, Printable)));
}

absl::Status AddPlaceInGraph(store::Reader& reader, const store::StoredAttempt& attempt,
                             const std::string& tensor, Sections& sections) {
  HP_ASSIGN_OR_RETURN(const diagnosis::Place place, diagnosis::FindPlace(reader, attempt, tensor));
  if (place.producer) {
    sections.Add("Op", {Printable(place.producer->op)});
    if (!place.producer->inputs.empty()) {
      sections.Add("Inputs", {Abridged(place.producer->inputs, kMostNeighbours, Printable)});
    }
  }
  if (!place.consumers.empty()) {
    sections.Add("Consumers", {Abridged(place.consumers, kMostNeighbours, [&](const Node& node) {
                   return (TraitsOf(node, place.is_in_outline) & op::kReturnsResult) != 0
                              ? "the step's result"
                              : Printable(fmt::format("{} ({})", node.name, node.op));
                 })});
  }
  if (place.source) sections.Add("Source", ToText(diagnosis::SourceLines(*place.source)));
  return absl::OkStatus();
}

std::vector<std::string> SegmentLines(const diagnosis::Timeline& timeline) {
  std::vector<std::string> lines;
  for (const auto& [attempt, steps] : timeline.segments()) {
    const bool is_abandoned = lines.size() > timeline.past().size();
    lines.push_back(fmt::format("{}: steps {} to {}{}", attempt.number, steps.first, steps.last,
                                is_abandoned ? ", which the latest attempt has not reached" : ""));
  }
  return lines;
}

std::string NormColumns(const Summary& summary) {
  const auto* pill = std::get_if<Pill>(&summary);
  const bool has_values = pill != nullptr && pill->finite() > 0;
  return fmt::format("{:>10} {:>10}", has_values ? Number(Norm(*pill)) : "",
                     has_values ? Number(Rms(*pill)) : "");
}

// The last steps, and those around the first in which the tensor's non-finite kinds changed.
void PrintRows(const std::vector<Record>& history, Terminal terminal) {
  const auto change = std::ranges::adjacent_find(
      history, std::not_equal_to(),
      [](const Record& record) { return NonFiniteKinds(record.summary); });
  fmt::print(terminal.out, "\n{:>10}  {} {:>10} {:>10}  type\n", "step", SummaryHeader(), "norm",
             "rms");
  bool printed = true;
  for (auto record = history.begin(); record != history.end(); ++record) {
    const bool wanted = history.end() - record <= int64_t{kRows} ||
                        (change != history.end() && std::abs(record - change) <= 3);
    if (!wanted && printed) fmt::print(terminal.out, "{:>10}\n", "...");
    printed = wanted;
    if (!wanted) continue;
    const std::string counts = NonFiniteCounts(record->summary);
    fmt::print(terminal.out, "{:>10}  {} {}  {}{}\n", record->step,
               SummaryColumns(record->summary, terminal.colour), NormColumns(record->summary),
               TypeAndShape(*record), counts.empty() ? "" : fmt::format("  ({})", counts));
  }
}

}  // namespace

absl::Status ShowTensor(const ShowOptions& options, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(const OpenedRun run,
                      OpenRun(options.store, options.run, terminal, options.attempt));
  const auto& [reader, attempts, unreadable] = run;
  HP_ASSIGN_OR_RETURN(const store::Tensors* tensors, reader->TensorsOf(attempts[0].run));
  HP_ASSIGN_OR_RETURN(const std::string tensor, Resolve(*tensors, options.tensor));
  const Role role =
      options.role.value_or(diagnosis::OwnRole(*tensors, tensor).value_or(Role::kOther));

  for (const store::AttemptSpan of_rank : store::SplitByRank(attempts)) {
    if (options.rank && of_rank[0].rank != options.rank) continue;
    HP_ASSIGN_OR_RETURN(const auto timelines, diagnosis::Timeline::OfRanks(*reader, of_rank));
    const diagnosis::Timeline& timeline = timelines[0];
    HP_ASSIGN_OR_RETURN(const std::vector<Record> history,
                        diagnosis::LoadHistory(*reader, timeline, tensor, role));
    if (history.empty()) continue;
    const store::StoredAttempt& attempt = timeline.latest();
    Sections sections(terminal.colour);
    sections.Add("Tensor",
                 {fmt::format("{} ({}) of run {}, rank {}, attempt {}", Printable(tensor),
                              Name(role), Printable(attempt.run), attempt.rank, attempt.number)});
    HP_RETURN_IF_ERROR(
        AddPlaceInGraph(*reader, *timeline.KeyOf(history.back().step).attempt, tensor, sections));
    sections.Add("Magnitude", {fmt::format("{}  steps {} to {}",
                                           Sparkline(diagnosis::Condense(history, kSparklineCells)),
                                           history.front().step, history.back().step)});
    if (timeline.segments().size() > 1) sections.Add("Attempts", SegmentLines(timeline));
    terminal.out << sections.text();
    PrintRows(history, terminal);
    return absl::OkStatus();
  }
  return absl::NotFoundError(
      fmt::format("{:?} ({}) is in no step of {}", tensor, Name(role),
                  options.rank ? fmt::format("rank {}", *options.rank) : "any rank"));
}

}  // namespace healthpill::cli
