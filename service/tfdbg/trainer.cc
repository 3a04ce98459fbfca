#include "service/tfdbg/trainer.h"

#include <algorithm>
#include <charconv>

#include "proto/tensorflow/debug_service.pb.h"

namespace healthpill::tfdbg {

bool KnownGraph::has_gates() const {
  return std::any_of(graph.nodes.begin(), graph.nodes.end(),
                     [](const Node& node) { return !node.gates.empty(); });
}

std::string GateReply(const std::vector<Node>& nodes, const std::optional<NamePattern>& open) {
  using Change = tensorflow::EventReply::DebugOpStateChange;
  tensorflow::EventReply reply;
  for (const Node& node : nodes) {
    for (const std::string& gate : node.gates) {
      const size_t colon = gate.find(':');
      int32_t slot = 0;
      std::from_chars(gate.data(), gate.data() + colon, slot);
      const bool wanted = open && open->Matches(node.name + ":" + gate.substr(0, colon));
      Change& change = *reply.add_debug_op_state_changes();
      change.set_state(wanted ? Change::READ_ONLY : Change::DISABLED);
      change.set_node_name(node.name);
      change.set_output_slot(slot);
      change.set_debug_op(gate.substr(colon + 1));
    }
  }
  return reply.SerializeAsString();
}

}  // namespace healthpill::tfdbg
