#include "service/diagnosis/trace/reason.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "service/model/spike.h"

namespace healthpill::diagnosis {
namespace {

using Found = std::optional<Reason>;

constexpr const char* kKeepPositive = "clamp the argument to a small positive minimum";
constexpr const char* kAddEpsilon =
    "add a small epsilon to the divisor, or leave out the empty case";
constexpr const char* kKeepInside = "clamp the argument to just inside the domain";
constexpr const char* kUnmaskOne =
    "leave one position unmasked, or mask with a large finite number";
constexpr const char* kMaskBefore = "replace such values before the op, not after it";

// The pill of no values if it is unknown.
Pill PillOf(const std::optional<Record>& record) {
  const Pill* pill = record ? std::get_if<Pill>(&record->summary) : nullptr;
  return pill != nullptr ? *pill : Pill{};
}

struct Operation {
  OpTraits traits;
  std::span<const Input> inputs;
  const Record& output;

  bool Is(OpTraits trait) const { return (traits & trait) != 0; }
  bool Gave(Kinds kinds) const { return (NonFiniteKinds(output.summary) & kinds) != 0; }
  Pill In(size_t index) const {
    return index < inputs.size() ? PillOf(inputs[index].record) : Pill{};
  }

  // Whether every input is known, and has no other non-finite values than these.
  bool TookOnly(Kinds allowed) const {
    return std::ranges::all_of(inputs, [&](const Input& input) {
      return input.record && (NonFiniteKinds(input.record->summary) & ~allowed) == 0;
    });
  }

  bool Took(Kinds kinds, std::optional<Input::Kind> from = std::nullopt) const {
    return std::ranges::any_of(inputs, [&](const Input& input) {
      return input.kind == from.value_or(input.kind) &&
             (KindsIn(PillOf(input.record)) & kinds) != 0;
    });
  }

  std::optional<Pill> Find(Input::Kind kind) const {
    const auto found = std::ranges::find(inputs, kind, &Input::kind);
    return found != inputs.end() && found->record ? std::optional(PillOf(found->record))
                                                  : std::nullopt;
  }
};

constexpr Kinds kInf = kNegInf | kPosInf;

Found OutOfDomain(const Operation& op) {
  const Pill x = op.In(op.Is(op::kIsLogOfSecond) ? 1 : 0);
  const bool is_log = op.Is(op::kIsLog | op::kIsLogOfSecond);
  if ((is_log && op.Gave(kNan) && x.negative > 0) || (op.Is(op::kIsLog1p) && x.min < -1)) {
    return Reason{"the log of a negative number", kKeepPositive};
  }
  if ((is_log && op.Gave(kNegInf) && x.zero > 0) || (op.Is(op::kIsLog1p) && x.min == -1)) {
    return Reason{"the log of a zero", "add a small epsilon, or use log_softmax or logsigmoid"};
  }
  if (op.Is(op::kIsRoot) && op.Gave(kNan) && x.negative > 0) {
    return Reason{"the root of a negative number", kKeepPositive};
  }
  if (op.Is(op::kIsPower) && op.Gave(kNan) && x.negative > 0) {
    return Reason{"a fractional power of a negative number", kKeepPositive};
  }
  if (op.Is(op::kIsPower) && x.zero > 0 && op.In(1).negative > 0) {
    return Reason{"a negative power of zero", kKeepPositive};
  }
  if (op.Is(op::kIsArcSine) && Magnitude(x) >= 1) {
    return Reason{"an inverse trigonometric function at or past -1 or 1", kKeepInside};
  }
  if (op.Is(op::kIsAreaCosine) && x.min < 1) {
    return Reason{"an inverse hyperbolic cosine below 1", kKeepInside};
  }
  if (op.Is(op::kIsLogit) && (x.min <= 0 || x.max >= 1)) {
    return Reason{"the logit of a number at or past 0 or 1", kKeepInside};
  }
  if (op.Is(op::kIsLogDeterminant) && op.TookOnly(0)) {
    return Reason{"the log of a determinant that is not positive", "add a little to the diagonal"};
  }
  if ((op.Is(op::kDividesByFirst) && x.zero > 0) ||
      (op.Is(op::kDividesBySecond) && op.In(1).zero > 0)) {
    return Reason{"a division by zero", kAddEpsilon};
  }
  if (op.Is(op::kIsSoftmax) && op.Gave(kNan) && KindsIn(x) == kNegInf) {
    return Reason{"a softmax over a row that is fully masked", kUnmaskOne};
  }
  return std::nullopt;
}

// Whether a sum of products of the inputs can pass the range. With both signs, that gives a NaN.
bool SumCanOverflow(const Operation& op, DType dtype) {
  if (op.Is(op::kDividesByFirst | op::kDividesBySecond | op::kIsPower | op::kIsMean |
            op::kIsDeviation)) {
    return false;
  }
  double product = 1;
  uint64_t terms = 0;
  for (const Input& input : op.inputs) {
    const Pill pill = PillOf(input.record);
    product *= std::max(1.0, Magnitude(pill));
    terms = std::max(terms, pill.count);
  }
  return op.TookOnly(0) && product * static_cast<double>(terms) > LargestFinite(dtype);
}

Found Overflow(const Operation& op) {
  if (!op.Is(op::kOnlyOverflows) || !op.output.dtype ||
      !op.TookOnly(op.Is(op::kAbsorbsNegInf) ? kNegInf : 0)) {
    return std::nullopt;
  }
  const DType dtype = *op.output.dtype;
  if (!op.Gave(kInf) && !SumCanOverflow(op, dtype)) return std::nullopt;
  return Reason{fmt::format("a {} overflow", Name(dtype)),
                op.Is(op::kIsExp)          ? "clamp the exponent, or subtract its maximum first"
                : dtype == DType::kFloat16 ? "compute this in float32 or bfloat16"
                                           : ""};
}

// Bad values that the op only passed on.
Found FromOutside(const Operation& op, bool is_in_loss) {
  using enum Input::Kind;
  if (op.Is(op::kLoadsState)) {
    return Reason{"the state was loaded this way",
                  "resume from an earlier checkpoint, and save state in float32"};
  }
  if (op.Took(kNan | kPosInf, kBuffer)) {
    return Reason{"a buffer that was not finite when the op read it",
                  "initialize it, also after to_empty() or loading on the meta device"};
  }
  if (op.Took(kNan | kPosInf, kData)) {
    if (op.Is(op::kIsLoss) || (is_in_loss && op.Is(op::kSubtracts))) {
      return Reason{"bad input data: a non-finite target", "drop or replace it before the loss"};
    }
    return Reason{"bad input data"};
  }
  if (op.Took(kNan, kConstant)) return Reason{"a NaN that the program gave as a number"};
  if (op.Is(op::kLeavesMemoryAsItIs)) {
    return Reason{"memory that was never initialized, or that a custom kernel wrote"};
  }
  return std::nullopt;
}

Found TooFewValues(const Operation& op) {
  if (!op.Gave(kNan) || !op.TookOnly(kNegInf) || op.inputs.empty()) return std::nullopt;
  if (const std::optional<Pill> labels = op.Find(Input::Kind::kLabels);
      labels && labels->count > 0) {
    const std::optional<Pill> ignored = op.Find(Input::Kind::kIgnoredLabel);
    if (ignored && labels->min == labels->max && labels->max == ignored->max) {
      return Reason{"every label is ignored, so the loss is 0 divided by 0",
                    "drop such batches, and see whether truncation cuts off the answers"};
    }
  }
  const uint64_t values = op.In(0).count;
  if (op.Is(op::kIsMean) && values == 0) {
    return Reason{"the mean of no values",
                  "leave out the empty case, or divide a sum by at least 1"};
  }
  if (op.Is(op::kIsDeviation) && values <= PillOf(op.output).count) {
    return Reason{"the deviation of fewer than two values",
                  "pass correction=0, or drop batches of one"};
  }
  return std::nullopt;
}

// The infinities here are masks: the trainer names an earlier op for any other.
Found ArithmeticOnInf(const Operation& op) {
  const bool has_small_values = std::ranges::all_of(op.inputs, [&](const Input& input) {
    const double largest = LargestFinite(op.output.dtype.value_or(DType::kFloat16));
    return Magnitude(PillOf(input.record)) < std::cbrt(largest);
  });
  const bool has_mask = op.Took(kNegInf) || std::ranges::any_of(op.inputs, [](const Input& input) {
                          return input.record && input.record->dtype == DType::kBool;
                        });
  if (op.Is(op::kIsAttention) && op.Gave(kNan) && has_mask && has_small_values) {
    return Reason{"attention over a row that is fully masked", kUnmaskOne};
  }
  if (op.Is(op::kIsCtc) && op.Gave(kPosInf)) {
    return Reason{"a target that no CTC alignment can give, as when it is too long for its input",
                  "drop such samples, or pass zero_infinity=True"};
  }
  if (!op.Took(kInf)) return std::nullopt;
  constexpr const char* kFiniteMask = "mask with a large finite number";
  if (op.Is(op::kIsLoss)) return Reason{"a loss over a class that is masked with Inf", kFiniteMask};
  if (!op.Gave(kNan)) return Reason{"a mask's Inf that nothing absorbs", kFiniteMask};
  if (op.Is(op::kMultiplies) && op.In(0).zero + op.In(1).zero > 0) {
    return Reason{"0 times Inf", "select with where or masked_fill, and do not multiply"};
  }
  if (op.Is(op::kAdds | op::kMultiplies)) return Reason{"Inf minus Inf", kFiniteMask};
  if (op.Is(op::kDividesBySecond)) return Reason{"Inf divided by Inf", kFiniteMask};
  return std::nullopt;
}

// Null for any other op.
const char* NameIfSingularAtZero(const Operation& op) {
  if (op.Is(op::kIsLog | op::kIsLogOfSecond)) return "a log";
  if (op.Is(op::kIsRoot)) return "a root";
  if (op.Is(op::kIsPower)) return "a power";
  if (op.Is(op::kDividesByFirst | op::kDividesBySecond)) return "a division";
  return op.Is(op::kIsNorm | op::kNormalizes) ? "a norm or angle" : nullptr;
}

// The inputs are those of the forward pass, and the gradient that came in was finite.
Found SingularDerivative(const Operation& op) {
  const Pill x = op.In(op.Is(op::kDividesBySecond | op::kIsLogOfSecond) ? 1 : 0);
  const char* const name = NameIfSingularAtZero(op);
  if (op.Is(op::kIsRoot | op::kIsPower) && op.Gave(kNan) && x.negative > 0 && x.zero == 0) {
    return Reason{fmt::format("the derivative of {} at a negative number", name), kMaskBefore};
  }
  if (name != nullptr && x.zero > 0) {
    return Reason{fmt::format("the derivative of {} at zero", name),
                  "keep the argument from zero, by a small epsilon or by a mask before the op"};
  }
  if (op.Is(op::kIsArcSine | op::kIsLogit) && Magnitude(x) >= 1) {
    return Reason{"the derivative of an inverse trigonometric function at -1 or 1", kKeepInside};
  }
  if (op.Is(op::kIsAreaCosine) && x.min <= 1) {
    return Reason{"the derivative of an inverse hyperbolic cosine at 1", kKeepInside};
  }
  if (op.Is(op::kIsDeviation) && op.Gave(kNan) && op.TookOnly(0)) {
    return Reason{"the derivative of a deviation that is zero",
                  "take the root of the variance plus a small epsilon"};
  }
  if (op.Is(op::kFindsEigenvalues) && op.TookOnly(0)) {
    return Reason{"repeated eigenvalues or singular values, where the vectors have no derivative",
                  "use only the values, or add a little noise to the matrix"};
  }
  if (op.Is(op::kIsSoftmax) && op.Took(kNegInf)) {
    return Reason{"the derivative of a softmax over a row that is fully masked", kUnmaskOne};
  }
  const DType dtype = op.output.dtype.value_or(DType::kFloat64);
  const bool exp_overflows = op.Is(op::kIsExp) && x.max > std::log(LargestFinite(dtype));
  if (exp_overflows || (!op.Gave(kNan) && op.TookOnly(0))) {
    return Reason{fmt::format("a {} overflow in the derivative", Name(dtype)),
                  exp_overflows ? kMaskBefore : ""};
  }
  return std::nullopt;
}

// The inputs are the finite gradients that came in. Any other kernel may have divided by zero.
Found OpaqueDerivative(const Operation& op) {
  if (!op.Is(op::kOnlyOverflows | op::kIsAttention) || !op.Gave(kInf) ||
      op.output.dtype != DType::kFloat16) {
    return std::nullopt;
  }
  return Reason{"a float16 overflow in the derivative",
                "compute this in float32 or bfloat16, or lower the loss scale"};
}

Found ForwardReason(const Operation& op, bool is_in_loss) {
  if (op.Is(op::kIsCollective)) {
    return Reason{"it came from another rank, or else the sum over the ranks overflowed"};
  }
  if (Found found = FromOutside(op, is_in_loss)) return found;
  if (Found found = TooFewValues(op)) return found;
  if (op.Is(op::kDividesBySecond) && op.Gave(kNan) && op.In(0).zero > 0 && op.In(1).zero > 0) {
    return Reason{"a division by zero: 0 divided by 0", kAddEpsilon};
  }
  if (op.Is(op::kNormalizes) && op.Gave(kNan) && op.In(0).zero + op.In(1).zero > 0 &&
      op.TookOnly(0)) {
    return Reason{"a division by zero: the norm of a zero vector, whose epsilon rounds to 0",
                  "pass a larger eps, or compute this in float32"};
  }
  if (Found found = OutOfDomain(op)) return found;
  if (Found found = Overflow(op)) return found;
  return ArithmeticOnInf(op);
}

}  // namespace

Reason ReasonFor(OpTraits traits, std::span<const Input> inputs, const Record& output) {
  const Operation op{traits, inputs, output};
  if (const Found found = OutOfDomain(op)) return *found;
  if (op.Is(op::kReadsData)) return {"bad input data"};
  return Overflow(op).value_or(Reason());
}

Reason ReasonForUpdate(const Record& spoiled, std::span<const Record> state) {
  if (spoiled.role == Role::kOptimizer && spoiled.dtype &&
      NonFiniteKinds(spoiled.summary) == kPosInf) {
    return {fmt::format("its state overflowed {}", Name(*spoiled.dtype)),
            "clip the gradients, or keep the state in a wider type"};
  }
  const auto is_lost_second_moment = [](const Record& record) {
    const Pill pill = PillOf(record);
    return record.dtype == DType::kFloat16 && pill.zero > 0 &&
           pill.negative + pill.nonfinite() == 0;
  };
  if (std::ranges::any_of(state, is_lost_second_moment)) {
    return {
        "it divided by a second moment that is zero in float16, where an epsilon below 3e-8 "
        "rounds to zero too",
        "keep the weights in float32 and use autocast, or pass an eps of 1e-4 or more"};
  }
  return {};
}

Reason ReasonFor(const Cause& cause, bool is_in_loss) {
  if (!cause.output) return {};
  const Operation op{TraitsOfOp(cause.op), cause.inputs, *cause.output};
  if (cause.is_opaque()) return OpaqueDerivative(op).value_or(Reason());
  if (cause.is_backward) return SingularDerivative(op).value_or(Reason());
  Reason reason = ForwardReason(op, is_in_loss || !cause.hidden_by.empty()).value_or(Reason());
  if (!cause.hidden_by.empty()) {
    reason.why =
        fmt::format("{}, which {} hides from the loss but not from the gradients",
                    reason.why.empty() ? "a non-finite value" : reason.why, cause.hidden_by);
    reason.remedy = kMaskBefore;
  }
  return reason;
}

}  // namespace healthpill::diagnosis
