#include "service/ingest/tfdbg/run_options.h"

#include <fmt/format.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <set>

#include "absl/strings/numbers.h"
#include "kernels/status_macros.h"
#include "proto/tensorflow/graph.pb.h"
#include "proto/tensorflow/run_options.pb.h"

namespace healthpill::tfdbg {
namespace {

// Without an error collector, protobuf logs each of the many fields that we do not know.
struct FirstError : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int, absl::string_view message) override {
#else
  void AddError(int line, int, const std::string& message) override {
#endif
    if (text.empty()) text = fmt::format("line {}: {:?}", line + 1, message);
  }

  std::string text;
};

bool HasOnlyNodes(const tensorflow::GraphDef& graph) {
  return graph.node_size() > 0 &&
         std::ranges::none_of(graph.node(), [](const tensorflow::NodeDef& node) {
           return node.name().empty() || node.op().empty();
         });
}

absl::StatusOr<tensorflow::GraphDef> ParseGraph(std::string bytes) {
  tensorflow::GraphDef graph;
  if (graph.ParseFromString(bytes) && HasOnlyNodes(graph)) return graph;
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(100);
  parser.RecordErrorsTo(&error);
  if (parser.ParseFromString(bytes, &graph) && HasOnlyNodes(graph)) return graph;
  return absl::InvalidArgumentError(
      fmt::format("it is no GraphDef with nodes, in binary or as text{}; of a SavedModel or a "
                  "MetaGraphDef, give the graph_def",
                  error.text.empty() ? "" : " (" + error.text + ")"));
}

// How many outputs an op has is not in the graph. A watch on one that it lacks is ignored.
std::set<std::pair<std::string, int32_t>> TensorsOf(const tensorflow::GraphDef& graph) {
  std::set<std::pair<std::string, int32_t>> tensors;
  for (const tensorflow::NodeDef& node : graph.node()) {
    tensors.emplace(node.name(), 0);
    for (const std::string& input : node.input()) {
      const std::string producer(WithoutSlot(input));
      if (int32_t slot = 0;
          producer != input && absl::SimpleAtoi(input.substr(producer.size() + 1), &slot)) {
        tensors.emplace(producer, slot);
      }
    }
  }
  return tensors;
}

}  // namespace

absl::StatusOr<std::string> MakeRunOptions(const std::string& graph_def, const std::string& url,
                                           const NamePattern& watch) {
  HP_ASSIGN_OR_RETURN(const tensorflow::GraphDef graph, ParseGraph(graph_def));
  std::set<std::pair<std::string, int32_t>> tensors = TensorsOf(graph);
  std::erase_if(tensors, [&](const auto& tensor) {
    return !watch.Matches(fmt::format("{}:{}", tensor.first, tensor.second));
  });
  if (tensors.empty()) {
    return absl::InvalidArgumentError(
        fmt::format("it has no tensor that matches {:?}", watch.text()));
  }
  if (watch.matches_all()) tensors.emplace("*", -1);  // Also what the optimizer makes of the graph.

  const bool has_path =
      std::ranges::count(url, '/') > 2;  // Gates never open for a URL with a path.
  tensorflow::RunOptions options;
  options.mutable_debug_options()->set_global_step(-1);
  for (const auto& [node, slot] : tensors) {
    tensorflow::DebugTensorWatch& added =
        *options.mutable_debug_options()->add_debug_tensor_watch_opts();
    added.set_node_name(node);
    added.set_output_slot(slot);
    added.add_debug_ops(has_path ? "DebugIdentity" : "DebugIdentity(gated_grpc=true)");
    added.add_debug_urls(url);
    added.set_tolerate_debug_op_creation_failures(true);
  }
  return options.SerializeAsString();
}

}  // namespace healthpill::tfdbg
