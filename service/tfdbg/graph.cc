#include "service/tfdbg/graph.h"

#include <fmt/format.h>

#include <unordered_map>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "proto/tensorflow/graph.pb.h"
#include "service/store/name_pattern.h"
#include "service/tfdbg/event.h"

namespace healthpill::tfdbg {
namespace {

using tensorflow::NodeDef;

const tensorflow::AttrValue& Attribute(const NodeDef& node, std::string_view key) {
  for (const NodeDef::Attr& attribute : node.attr()) {
    if (attribute.key() == key) return attribute.value();
  }
  return tensorflow::AttrValue::default_instance();
}

bool IsCopy(const NodeDef& node) {
  return node.name().starts_with("__copy_") && node.input_size() > 0;
}
bool IsWatch(const NodeDef& node) { return node.name().starts_with("__dbg_"); }

std::string WithSlot(const std::string& input) {
  return WithoutSlot(input).size() == input.size() ? input + ":0" : input;
}

// What the debugger added to a graph.
struct DebuggerNodes {
  std::unordered_map<std::string, std::string> originals;           // By their copies.
  std::unordered_map<std::string, std::vector<std::string>> gates;  // For each watched node.
};

DebuggerNodes FindDebuggerNodes(const tensorflow::GraphDef& graph) {
  DebuggerNodes found;
  for (const NodeDef& node : graph.node()) {
    if (IsCopy(node)) found.originals[WithSlot(node.name())] = WithSlot(node.input(0));
    if (!IsWatch(node)) continue;
    const std::string tensor = WithSlot(Attribute(node, "tensor_name").s());
    const std::string watched(WithoutSlot(tensor));
    found.gates[watched].push_back(
        fmt::format("{}:{}", tensor.substr(watched.size() + 1), node.op()));
  }
  return found;
}

std::vector<std::string> DataInputs(const NodeDef& node, const DebuggerNodes& debugger) {
  std::vector<std::string> inputs;
  for (const std::string& input : node.input()) {
    if (input.starts_with('^')) continue;
    const auto original = debugger.originals.find(WithSlot(input));
    inputs.push_back(original != debugger.originals.end() ? original->second : WithSlot(input));
  }
  return inputs;
}

}  // namespace

IncomingGraph::Progress IncomingGraph::Add(SliceReader chunk) {
  const std::string text = ToString(chunk);
  const std::vector<absl::string_view> parts = absl::StrSplit(text, absl::MaxSplits('|', 3));
  int64_t index = 0;
  int64_t chunks = 0;
  if (parts.size() != 4 || !absl::SimpleAtoi(parts[1], &index) ||
      !absl::SimpleAtoi(parts[2], &chunks) || index < 0 || index >= chunks) {
    return {.status = absl::InvalidArgumentError("a graph's chunk has a malformed header")};
  }

  Progress progress{.sender_waits = index == chunks - 1};
  auto entry = partial_.extract(partial_.try_emplace(std::string(parts[0])).first);
  Partial& partial = entry.mapped();
  if (index != partial.chunks_seen++) {
    progress.status =
        absl::InvalidArgumentError(fmt::format("chunk {} of a graph came out of turn", index));
    return progress;
  }
  partial.bytes.append(parts[3].data(), parts[3].size());
  if (progress.sender_waits) {
    progress.status = AddDevice(partial.bytes, progress.gated);
  } else {
    partial_.insert(std::move(entry));
  }
  return progress;
}

absl::Status IncomingGraph::AddDevice(const std::string& graph_def, std::vector<Node>& gated) {
  tensorflow::GraphDef graph;
  if (!graph.ParseFromString(graph_def)) {
    return absl::InvalidArgumentError("a graph is not a well-formed GraphDef");
  }

  DebuggerNodes debugger = FindDebuggerNodes(graph);
  for (const NodeDef& definition : graph.node()) {
    if (IsCopy(definition) || IsWatch(definition)) continue;
    Node node{.name = definition.name(),
              .op = definition.op(),
              .inputs = DataInputs(definition, debugger)};
    const std::string& edge = Attribute(definition, "tensor_name").s();
    if ((node.op == "_Send" || node.op == "_HostSend") && !node.inputs.empty()) {
      sent_[edge] = node.inputs[0];
      continue;
    }
    if (node.op == "_Recv" || node.op == "_HostRecv") received_[nodes_.size()] = edge;
    if (auto watches = debugger.gates.extract(node.name)) {
      node.watched = true;
      node.gates = std::move(watches.mapped());
    }
    if (!node.gates.empty()) gated.push_back(node);
    nodes_.push_back(std::move(node));
  }
  // A watch whose node is not in this graph still has a gate to open.
  for (auto& [name, gates] : debugger.gates) {
    gated.push_back(
        nodes_.emplace_back(Node{.name = name, .watched = true, .gates = std::move(gates)}));
  }
  return absl::OkStatus();
}

std::vector<Node> IncomingGraph::TakeNodes() {
  for (const auto& [index, edge] : std::exchange(received_, {})) {
    if (const auto sent = sent_.find(edge); sent != sent_.end()) {
      nodes_[index].inputs = {sent->second};
    }
  }
  sent_.clear();
  return std::exchange(nodes_, {});
}

}  // namespace healthpill::tfdbg
