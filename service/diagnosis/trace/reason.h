// Names the arithmetic behind an origin.
#pragma once

#include <span>
#include <string>

#include "service/model/cause.h"
#include "service/model/op_traits.h"

namespace healthpill::diagnosis {

// Both are empty unless the op's traits and its inputs' pills make the reason plain.
struct Reason {
  std::string why;
  std::string remedy;  // The usual one, if there is any.
};

// For a node of a graph, of which only the watched inputs are known.
Reason ReasonFor(OpTraits traits, std::span<const Input> inputs, const Record& output);

// For an optimizer that had finite gradients. `state` is what it keeps for the same weight.
Reason ReasonForUpdate(const Record& spoiled, std::span<const Record> state);

// For an op that was seen with all its operands. `is_in_loss` says that the first tensor that it
// spoiled is a loss.
Reason ReasonFor(const Cause& cause, bool is_in_loss);

}  // namespace healthpill::diagnosis
