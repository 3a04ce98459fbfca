// Watches the backward pass of one op: if it is given finite gradients and makes a bad one, it is
// to blame. A hook is too dear for every op, so only those that are apt to do that get one.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "python/extension/torch/values.h"

namespace healthpill::python {

class Derivative {
 public:
  // Its operands are read now, so that a report can give the reason. Nothing if the program's
  // numbers rule out a singularity.
  static std::optional<Derivative> OfSingular(const std::shared_ptr<Values>& values,
                                              const recorder::Value& result);

  // For a kernel of which nothing is known. A healthy light step reads nothing for it.
  static Derivative OfOpaque(const std::shared_ptr<Values>& values,
                             const recorder::Computation& computation);

  // It is kept until the backward pass, to be saved if that fails.
  void KeepCall(Values& values, std::shared_ptr<KeptCall> call);

  // Hooks the nodes that the op added to autograd's graph: from `last` back to the `earlier` ones.
  void Hook(const Torch& torch, nb::handle last, std::vector<nb::object> earlier) const;

  // Autograd calls it after each of those nodes.
  void operator()(const nb::tuple& results, const nb::tuple& given) const;

 private:
  Derivative(std::weak_ptr<Values> values, recorder::OpGraph op)
      : values_(std::move(values)), op_(std::make_shared<recorder::OpGraph>(std::move(op))) {}

  void HookSecondDerivative(const Torch& torch, nb::handle result, const nb::tuple& given) const;

  std::weak_ptr<Values> values_;
  std::shared_ptr<const recorder::OpGraph> op_;  // As a Suspect has it.
  std::shared_ptr<KeptCall> call_;
};

}  // namespace healthpill::python
