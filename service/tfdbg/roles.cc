#include "service/tfdbg/roles.h"

#include <re2/re2.h>

#include <string_view>
#include <unordered_map>

#include "service/store/name_pattern.h"

namespace healthpill::tfdbg {
namespace {

bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool InGradientScope(std::string_view name) {
  static const LazyRE2 kScope = {R"((^|/)(gradients|gradient_tape)(_\d+)?/)"};
  return Contains(name, "gradient") && RE2::PartialMatch(name, *kScope);
}

bool IsVariable(std::string_view op) {
  return op == "Variable" || op == "VariableV2" || op == "VarHandleOp";
}

// ApplyAdam, ResourceSparseApplyMomentum and their kin. The first input is the weight.
bool IsUpdate(std::string_view op) { return Contains(op, "Apply"); }

}  // namespace

Roles::Roles(const Graph& graph) {
  std::unordered_map<std::string_view, const Node*> nodes;
  for (const Node& node : graph.nodes) nodes[node.name] = &node;
  const auto producer = [&](const std::string& tensor) {
    const auto found = nodes.find(WithoutSlot(tensor));
    return found != nodes.end() ? found->second : nullptr;
  };
  // The variable whose value or handle a node passes on unchanged.
  const auto variable_behind = [&](const Node* node) {
    for (int hops = 0; node != nullptr && hops < 8 && !node->inputs.empty(); ++hops) {
      if (node->op != "ReadVariableOp" && node->op != "Identity" && node->op != "_Recv") break;
      node = producer(node->inputs[0]);
    }
    return node != nullptr && IsVariable(node->op) ? node : nullptr;
  };

  for (const Node& node : graph.nodes) {
    const Role role = node.op == "Const" ? Role::kOther
                      : IsVariable(node.op) || IsUpdate(node.op) || node.op == "ReadVariableOp"
                          ? Role::kWeight
                      : InGradientScope(node.name) ? Role::kGradient
                                                   : Role::kActivation;
    by_node_[node.name] = role;
  }
  for (const Node& update : graph.nodes) {
    if (!IsUpdate(update.op)) continue;
    for (size_t i = 1; i < update.inputs.size(); ++i) {
      if (const Node* state = variable_behind(producer(update.inputs[i])))
        by_node_[state->name] = Role::kOptimizer;
    }
  }
  for (const Node& node : graph.nodes) {
    if (const Node* variable = variable_behind(&node))
      by_node_[node.name] = by_node_[variable->name];
  }
  // What is computed from gradients, such as their clipped form, is a gradient too.
  std::unordered_multimap<const Node*, const Node*> consumers;
  std::vector<const Node*> gradients;
  for (const Node& node : graph.nodes) {
    for (const std::string& input : node.inputs) consumers.emplace(producer(input), &node);
    if (by_node_[node.name] == Role::kGradient) gradients.push_back(&node);
  }
  while (!gradients.empty()) {
    const auto [first, last] = consumers.equal_range(gradients.back());
    gradients.pop_back();
    for (auto consumer = first; consumer != last; ++consumer) {
      Role& role = by_node_[consumer->second->name];
      if (role != Role::kActivation) continue;
      role = Role::kGradient;
      gradients.push_back(consumer->second);
    }
  }
}

Role Roles::Of(const Record& record) const {
  const std::string node(WithoutSlot(record.tensor));
  const auto known = by_node_.find(node);
  const Role role = known != by_node_.end()            ? known->second
                    : Contains(node, "ReadVariableOp") ? Role::kWeight
                    : InGradientScope(node)            ? Role::kGradient
                                                       : Role::kActivation;
  // Shapes, indexes, counters and handles.
  return record.dtype && !IsFloating(*record.dtype) ? Role::kOther : role;
}

}  // namespace healthpill::tfdbg
