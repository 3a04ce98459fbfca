#include "service/diagnosis/rules/graph_purposes.h"

#include "service/model/dataflow.h"

namespace healthpill::diagnosis {
namespace {

rules::GraphPurposes PurposesIn(const Dataflow& flow) {
  using rules::Purpose;
  rules::GraphPurposes found;
  for (const Node& node : flow.graph().nodes) {
    if (flow.Has(&node, op::kReadsData)) found.by_tensor[node.name + ":0"] = Purpose::kData;
    if (node.inputs.empty()) continue;
    const std::string& input = node.inputs[0];
    if (flow.Has(&node, op::kTakesLogits)) {
      found.by_tensor[input] = Purpose::kLogits;
      found.loss_op = node.op;
    }
    if (flow.Has(&node, op::kStepsWeight)) found.by_tensor[input] = Purpose::kTrained;
    if (SeedsGradients(input) && NodeInUsersProgram(node.name) != node.name) {
      found.by_tensor[NodeInUsersProgram(node.name) + ":0"] = Purpose::kObjective;
    }
  }
  return found;
}

}  // namespace

void LearnGraph(const Graph& graph, rules::Purposes& purposes) {
  if (graph.is_outline) {
    purposes.LearnOutline(graph);
  } else if (!graph.nodes.empty()) {
    purposes.Learn(PurposesIn(Dataflow(graph)));
  }
}

}  // namespace healthpill::diagnosis
