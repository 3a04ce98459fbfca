#include "service/diagnosis/trace/unfinished.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "kernels/status_macros.h"

namespace healthpill::diagnosis {
namespace {

constexpr size_t kLastRecords = 5;
constexpr size_t kMostStuckOps = 3;

// Whether a full step has fewer records than each of the two full ones before it. One would not do,
// since a first step often has a few tensors more.
bool HasFewerRecords(std::span<const store::StoredStep> steps, size_t index) {
  int compared = 0;
  for (const store::StoredStep& step : steps.first(index) | std::views::reverse) {
    if (step.filtered) continue;
    if (step.records <= steps[index].records) return false;
    if (++compared == 2) return true;
  }
  return false;
}

}  // namespace

// How many records a light step has depends on the blocks that it read. So it is short if it lacks
// the last tensor of each of the two steps before it.
absl::StatusOr<bool> IsShort(Detector& detector, size_t index, const Snapshot& now) {
  if (now.step().is_summary) return !now.step().ended;
  if (!now.is_light()) return HasFewerRecords(detector.steps(), index);
  if (index < 2) return false;
  for (const size_t earlier : {index - 1, index - 2}) {
    HP_ASSIGN_OR_RETURN(const Snapshot step, detector.Load(earlier));
    if (step.records().empty()) return false;
    const Record& last = step.records().back();
    if (now.Nearest(last.tensor, last.role) != nullptr) return false;
  }
  return true;
}

std::optional<UnfinishedStep> FindUnfinished(const Snapshot& now, int64_t rank, bool is_short) {
  const std::vector<Record>& records = now.records();
  UnfinishedStep unfinished{rank, now.step().number, now.step().ended};
  unfinished.has_loss = std::ranges::any_of(records, IsNamedLikeLoss);
  unfinished.last_records.assign(records.end() - std::min(kLastRecords, records.size()),
                                 records.end());
  if (records.empty() || now.step().skipped.has_value()) return std::nullopt;
  // A client that closes may have logged a little after its last step, and begun no other.
  if (now.step().graph && !now.has_all_edges() && now.step().ended && !now.HasTrainingInput()) {
    return std::nullopt;
  }
  for (const Record* bad : now.newly_bad()) {
    if (!now.step().ended && unfinished.turned_bad.size() < kLastRecords)
      unfinished.turned_bad.push_back(*bad);
  }
  if (!now.has_all_edges()) {
    return is_short ? std::optional(unfinished) : std::nullopt;
  }

  const auto arrived = [&](const std::string& tensor) { return now.Nearest(tensor) != nullptr; };
  const auto missing = [&](const std::string& tensor) {
    return now.coverage().Sees(tensor) && !arrived(tensor);
  };
  std::unordered_set<std::string_view> ran;
  for (const Record& record : records) ran.insert(WithoutSlot(record.tensor));
  // The ops of a branch that is not taken are missing from every step, so there only results count.
  const bool has_branches = now.flow().AnyNodeHas(op::kBranches);
  bool stopped_short = false;
  for (const Node& node : now.flow().graph().nodes) {
    if (now.flow().Has(&node, op::kReturnsResult) || !has_branches) {
      stopped_short |= std::ranges::any_of(node.inputs, missing);
    }
    const bool stuck = !ran.contains(node.name) && missing(node.name + ":0") &&
                       !node.inputs.empty() && std::ranges::all_of(node.inputs, arrived);
    if (stuck && unfinished.stuck.size() < kMostStuckOps) {
      unfinished.stuck.push_back(
          {node.name, node.op, InputsOf(now, node, records.back().order + 1)});
    }
  }
  return stopped_short ? std::optional(unfinished) : std::nullopt;
}

}  // namespace healthpill::diagnosis
