// What an op means to the diagnosis. Only the tables in op_traits.cc and function_traits.cc know
// the frameworks' op names.
#pragma once

#include <cstdint>
#include <string>

#include "service/model/record.h"

namespace healthpill {

// A set of the traits in `op`.
using OpTraits = uint64_t;

namespace op {

enum : OpTraits {
  // Where values come from.
  kReadsData = 1 << 0,
  kIsModelInput = 1 << 1,
  kIsConstant = 1 << 2,
  kIsVariable = 1 << 3,
  kReadsVariable = 1 << 4,
  kIsCollective = 1 << 5,  // Passes on the values of other ranks.
  kHidesInputs = 1 << 6,   // Has inputs that its graph does not list.

  // Where they go.
  kUpdatesWeight = 1 << 7,  // An optimizer's step. The first input is the weight.
  kWritesState = 1 << 8,
  kReplacesState = 1 << 9,  // As an initializer does.
  kReturnsResult = 1 << 10,
  kIsLoss = 1 << 11,
  kStepsWeight = 1 << 12,  // An optimizer's step, or one that is written by hand.

  // How they travel.
  kForwardsInput = 1 << 13,
  kBranches = 1 << 14,
  kEntersLoop = 1 << 15,
  kClosesLoop = 1 << 16,
  kReadsOnlyShape = 1 << 17,

  // Arithmetic.
  kAbsorbsNegInf = 1 << 18,
  kOnlyOverflows = 1 << 19,  // Gives an Inf from finite inputs in no other way.
  kIsLog = 1 << 20,
  kIsLog1p = 1 << 21,
  kIsRoot = 1 << 22,
  kDividesByFirst = 1 << 23,
  kDividesBySecond = 1 << 24,
  kIsSoftmax = 1 << 25,
  kIsPower = 1 << 26,
  kIsArcSine = 1 << 27,  // Or another whose domain is from -1 to 1.
  kIsAreaCosine = 1 << 28,
  kIsLogit = 1 << 29,
  kIsLogOfSecond = 1 << 30,
  kIsLogDeterminant = 1ULL << 31,
  kMultiplies = 1ULL << 32,
  kAdds = 1ULL << 33,
  kSubtracts = 1ULL << 34,
  kIsMean = 1ULL << 35,
  kIsDeviation = 1ULL << 36,
  kIsNorm = 1ULL << 37,  // Or an angle: either has no derivative at the origin.
  kNormalizes = 1ULL << 38,
  kIsAttention = 1ULL << 39,
  kIsCtc = 1ULL << 40,
  kFindsEigenvalues = 1ULL << 41,
  kIsExp = 1ULL << 42,

  // Where else values come from.
  kLeavesMemoryAsItIs = 1ULL << 43,
  kLoadsState = 1ULL << 44,
  kIsCompiled = 1ULL << 45,  // Stands for ops that a compiler hides.

  // What a loss takes.
  kTakesLogits = 1ULL << 46,
  kTakesProbabilities = 1ULL << 47,
  kTakesLogProbabilities = 1ULL << 48,
  kPicksOneClass = 1ULL << 49,

  // The range of the result.
  kIsNeverNegative = 1ULL << 50,
  kIsWithinOne = 1ULL << 51,

  // What a trainer must know as it notes ops.
  kIsIgnored = 1ULL << 52,     // Gives no tensor that could be bad, or belongs to an optimizer.
  kIsAlias = 1ULL << 53,       // The result has the operand's values.
  kMoves = 1ULL << 54,         // The result has some of the operands' values.
  kWrites = 1ULL << 55,        // In place, it overwrites a part of the first operand.
  kIsArithmetic = 1ULL << 56,  // An integer argument is an operand, and no axis or size.
  kIsSingular = 1ULL << 57,    // Its derivative can be non-finite, given a finite gradient.
  kHides = 1ULL << 58,         // Can keep a non-finite value from its result, by a mask.
  kDrops = 1ULL << 59,         // Can do that in any other way, as a maximum or a slice does.
  kCarries = 1ULL << 60,       // Its derivative multiplies by an operand or by the result.
  kComparesWithTarget = 1ULL << 61,  // Its first two arguments are a prediction and a target.
  kFlipsSign = 1ULL << 62,
};

}  // namespace op

// A node of an outline may stand for a chain of ops, and then has the traits of the whole chain.
OpTraits TraitsOf(const Node& node, bool is_in_outline);

// A trainer can link these three, since they need no regular expressions: the traits of a function
// that it notes, of a name that our clients give to an outline's node, and of a loss op of
// TensorFlow's.
OpTraits TraitsOfFunction(const std::string& name);
OpTraits TraitsOfOwnOp(const std::string& name);
OpTraits TraitsOfTensorFlowLoss(const std::string& name);

// Of the op that a Cause names.
OpTraits TraitsOfOp(const std::string& name);

// Whether this is the constant from which TensorFlow's backward pass starts.
bool SeedsGradients(const std::string& tensor);

// The node of the user's program whose source line answers for this one. A framework makes nodes
// of its own for gradients, for feeds, and for tensors from other devices.
std::string NodeInUsersProgram(std::string node);

// False for what only passes a gradient on, among the ops that an outline lists between tensors.
bool HasOwnDerivative(const std::string& op);

}  // namespace healthpill
