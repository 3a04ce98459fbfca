// Describes a tensor in which damage began.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/trace/snapshot.h"
#include "service/model/cause.h"
#include "service/store/reader.h"

namespace healthpill::diagnosis {

// The innermost line of the user's own code that made a node.
absl::StatusOr<std::optional<SourceLine>> FindSourceLine(store::Reader& reader,
                                                         const store::StoredAttempt& attempt,
                                                         const std::string& node);

// An op's inputs as they were at that point of the step.
std::vector<Input> InputsOf(const Snapshot& now, const Node& node, int64_t order);

struct Origin {
  store::StoredAttempt attempt;
  Step step;
  Record record;
  std::string op;  // Empty if there are no edges.
  std::vector<Input> inputs;
  std::vector<std::string> through;  // The unwatched ops between the inputs and the record.
  std::optional<SourceLine> source;
  std::string why;  // Empty unless op and inputs make it plain.
  std::string remedy;

  // If any of several ops may have spoiled a gradient: the tensor before them, and those after.
  // Then there is no `op` or `source`.
  struct Bound {
    std::string tensor;
    std::optional<SourceLine> source;
  };
  std::vector<Bound> between;

  // These come from a trainer that watches its ops. Then `op`, `inputs` and `source` are those of
  // the op that did it, which may lie some way before the record.
  std::optional<Record> op_output;
  std::optional<SourceLine> caller;  // The user's own line, if `source` is in a library.
  std::vector<int64_t> rows;
  // If the evidence was overwritten: the ops of which one did it. Then there is no `op`, `source`
  // or `why`.
  std::vector<Cause::Candidate> candidates;

  std::vector<Record> model_inputs;  // Of the pass that failed.
  std::string saved_inputs;          // The path of a file that has their values.
  std::string saved_unit;  // And of one with the op or the block, for `healthpill replay`.
  bool is_in_first_step = false;
  bool is_from_another_rank = false;
  bool is_told = false;  // By the trainer, whose pills are lost. Then the record has none.

  // Set if it is one of several leaves of a pytree that turned bad in an unknown order: all of
  // those, and the leaves that stayed finite.
  std::vector<Record> tied;
  std::vector<Record> spared;

  // What may hide an earlier cause, and how to see more. If there is any, this is only the first
  // bad tensor seen.
  std::vector<std::string> blind_spots;
  std::string remark;  // On a limit of light steps that seldom matters, and so is no blind spot.
};

absl::StatusOr<Origin> Explain(store::Reader& reader, const store::StoredAttempt& attempt,
                               const Snapshot& now, const Record& record);

}  // namespace healthpill::diagnosis
