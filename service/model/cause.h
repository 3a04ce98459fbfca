// The op in which a non-finite value began, as a trainer that watches its ops tells it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "service/model/record.h"

namespace healthpill {

struct SourceLine {
  std::string file;
  int64_t line = 0;
  std::string text;  // Empty if the trainer did not send it.
};

// What an op took.
struct Input {
  // Numbered as collector.proto's OperandKind.
  enum class Kind : uint8_t {
    kComputed,
    kConstant,
    kData,
    kBuffer,
    kLabels,
    kIgnoredLabel,
    kGradient
  };

  std::string tensor;
  std::optional<Record> record;
  Kind kind = Kind::kComputed;
};

// collector.proto explains the fields.
struct Cause {
  struct Candidate {
    std::string op;
    std::optional<SourceLine> source;
  };

  int64_t step = 0;
  int64_t order = 0;
  std::string tensor;
  std::string op;
  bool is_backward = false;
  std::string hidden_by;
  std::optional<Record> output;
  std::vector<Input> inputs;
  std::vector<SourceLine> frames;
  std::vector<int64_t> rows;
  std::vector<Candidate> candidates;

  // Whether all that is known is that the op's derivative was given finite gradients.
  bool is_opaque() const { return !inputs.empty() && inputs[0].kind == Input::Kind::kGradient; }

  // False if only the rows are known.
  bool blames_an_op() const { return !op.empty() || !candidates.empty(); }
};

// Of several causes for one gradient, the one with the most explains it best: an op in the backward
// pass; then a value that the forward pass hid; then a kernel, which may only have met that value.
int Merit(const Cause& cause);

// The store keeps a cause as a fact whose value is JSON.
Fact ToFact(const Cause& cause);

// Nothing for a fact of another kind, or one that is damaged.
std::optional<Cause> ToCause(const Fact& fact);

// What a trainer has found by itself. collector.proto explains it, under Failure.
struct ToldFailure {
  Record origin;  // Step, tensor and role are set.
  bool is_divergence = false;
  std::string why;
  std::optional<SourceLine> source;
};

Fact ToFact(const ToldFailure& failure);

// Nothing for a fact of another kind, or one that is malformed.
std::optional<ToldFailure> ToFailure(const Fact& fact);

}  // namespace healthpill
