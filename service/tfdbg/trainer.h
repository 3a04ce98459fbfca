// What the server remembers of one TensorFlow process between its connections.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "service/store/name_pattern.h"
#include "service/store/record.h"
#include "service/tfdbg/roles.h"

namespace healthpill::tfdbg {

// TensorFlow sends a graph only the first time that it runs it.
struct KnownGraph {
  explicit KnownGraph(Graph stored) : graph(std::move(stored)), roles(Dataflow(graph)) {}

  bool has_gates() const;

  Graph graph;
  Roles roles;
};

// Belongs to the one stream that has claimed it from the Roster.
struct Trainer {
  std::shared_ptr<const Attempt> attempt;
  int64_t last_step = std::numeric_limits<int64_t>::min();
  std::map<std::string, std::shared_ptr<const KnownGraph>> graphs;  // By signature.

  // Gates live in the client, and graphs share them. These graphs' gates are known to be as
  // `gates_open` says; the others' may be either way.
  bool gates_open = true;
  std::set<int64_t> graphs_with_gates_set;

  std::set<std::string> warnings;  // Those logged, so that each is logged once.
};

// A serialized EventReply that opens the gates of the tensors in `open`, and shuts all others.
std::string GateReply(const std::vector<Node>& nodes, const std::optional<NamePattern>& open);

}  // namespace healthpill::tfdbg
