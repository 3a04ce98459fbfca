// One tensor's history, and its place in the graph.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/timeline.h"
#include "service/diagnosis/trace/origin.h"
#include "service/store/reader.h"

namespace healthpill::diagnosis {

// The role of a tensor, and not of its gradient of the same name. Unset for an unknown name.
std::optional<Role> OwnRole(const store::Tensors& tensors, const std::string& name);

// The worst record of each step.
absl::StatusOr<std::vector<Record>> LoadHistory(store::Reader& reader, const Timeline& timeline,
                                                const std::string& name, Role role,
                                                store::Interval steps = {});

// To at most this many, each for an equal share. A bad step always stands for its share.
std::vector<Record> Condense(const std::vector<Record>& history, size_t most);

struct Place {
  std::optional<Node> producer;
  std::vector<Node> consumers;
  bool is_in_outline = false;  // Where a node has its tensor's very name.
  std::optional<SourceLine> source;
};

absl::StatusOr<Place> FindPlace(store::Reader& reader, const store::StoredAttempt& attempt,
                                const std::string& name);

}  // namespace healthpill::diagnosis
