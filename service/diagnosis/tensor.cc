#include "service/diagnosis/tensor.h"

#include <algorithm>
#include <set>

#include "kernels/status_macros.h"

namespace healthpill::diagnosis {

std::optional<Role> OwnRole(const store::Tensors& tensors, const std::string& name) {
  std::optional<Role> role;
  const auto precedence = [](Role each) { return std::pair(IsGradient(each), each); };
  for (const auto& [id, tensor] : tensors) {
    if (tensor.tensor == name && (!role || precedence(tensor.role) < precedence(*role))) {
      role = tensor.role;
    }
  }
  return role;
}

absl::StatusOr<std::vector<Record>> LoadHistory(store::Reader& reader, const Timeline& timeline,
                                                const std::string& name, Role role,
                                                store::Interval steps) {
  std::vector<Record> history;
  const auto add = [&](const Attempt&, const Step&, const std::vector<Record>& records) {
    for (const Record& record : records) KeepWorstOfStep(history, record);
  };
  HP_RETURN_IF_ERROR(timeline.ForEachStep(
      reader, {.tensor = NamePattern::Exactly(name), .role = role, .steps = steps}, add));
  return history;
}

std::vector<Record> Condense(const std::vector<Record>& history, size_t most) {
  std::vector<Record> kept;
  for (size_t i = 0; i < history.size(); ++i) {
    if (i * std::min(most, history.size()) / history.size() == kept.size())
      kept.push_back(history[i]);
    KeepWorse(kept.back(), history[i]);
  }
  return kept;
}

absl::StatusOr<Place> FindPlace(store::Reader& reader, const store::StoredAttempt& attempt,
                                const std::string& name) {
  HP_ASSIGN_OR_RETURN(const std::vector<Graph> graphs, reader.Graphs(attempt, 0));
  Place place;
  std::set<std::string> listed;
  for (const Graph& graph : graphs) {
    place.is_in_outline |= graph.is_outline;
    for (const Node& node : graph.nodes) {
      if (node.name == (graph.is_outline ? name : WithoutSlot(name))) place.producer = node;
      if (std::ranges::count(node.inputs, name) > 0 && listed.insert(node.name).second) {
        place.consumers.push_back(node);
      }
    }
  }
  HP_ASSIGN_OR_RETURN(
      place.source,
      FindSourceLine(reader, attempt, place.is_in_outline ? name : std::string(WithoutSlot(name))));
  return place;
}

}  // namespace healthpill::diagnosis
