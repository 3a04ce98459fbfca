#include "python/extension/torch/kept_call.h"

#include <string_view>
#include <utility>

namespace healthpill::python {
namespace {

bool IsOfPythonClass(nb::handle object) {
  return (PyType_GetFlags(Py_TYPE(object.ptr())) & Py_TPFLAGS_HEAPTYPE) != 0;
}

}  // namespace

KeptCall::KeptCall(const Torch& torch, nb::handle function, const nb::tuple& args,
                   nb::handle kwargs, nb::object context)
    : function(nb::borrow(function)), context(std::move(context)) {
  Add(torch, {}, args, 0);
  if (kwargs) Add(torch, {}, kwargs, 0);
}

// NOLINTNEXTLINE(misc-no-recursion): at most kDeepest.
void KeptCall::Add(const Torch& torch, nb::handle key, nb::handle value, int depth) {
  using enum Argument::Kind;
  constexpr int kDeepest = 5;
  PyObject* const object = value.ptr();
  if (torch.IsTensor(value)) {
    arguments_.push_back({.key = nb::borrow(key),
                          .value = nb::borrow(value),
                          .kind = kTensor,
                          .version_or_items = torch.VersionOf(value)});
  } else if (depth < kDeepest && (PyTuple_CheckExact(object) || PyList_CheckExact(object))) {
    arguments_.push_back({.key = nb::borrow(key),
                          .kind = PyList_CheckExact(object) ? kList : kTuple,
                          .version_or_items = static_cast<int64_t>(nb::len(value))});
    for (const nb::handle each : value) Add(torch, {}, each, depth + 1);
  } else if (depth < kDeepest && PyDict_CheckExact(object)) {
    arguments_.push_back({.key = nb::borrow(key),
                          .kind = kDict,
                          .version_or_items = static_cast<int64_t>(nb::len(value))});
    for (const auto [name, each] : nb::borrow<nb::dict>(value)) Add(torch, name, each, depth + 1);
  } else {
    // A block adds its own keys and values to one of transformers' caches, and runs without it too.
    const bool is_cache = IsOfPythonClass(value) &&
                          std::string_view(nb::type_name(value.type()).c_str()).ends_with("Cache");
    lacks_cache |= is_cache;
    arguments_.push_back(
        {.key = nb::borrow(key), .value = is_cache ? nb::none() : nb::borrow(value)});
  }
}

// A parameter lives anyway, and is not counted or detached.
uint64_t KeptCall::Bytes(const Torch& torch) const {
  uint64_t bytes = 0;
  for (const Argument& each : arguments_) {
    if (each.kind != Argument::Kind::kTensor || each.is_weak || torch.IsParameter(each.value)) {
      continue;
    }
    const nb::object inner = torch.Inner(each.value);
    const nb::object base = torch.Base(inner);
    bytes += torch.BytesOf(base.is_none() ? inner : base);
  }
  return bytes;
}

void KeptCall::Detach(const Torch& torch) {
  for (Argument& each : arguments_) {
    if (each.kind == Argument::Kind::kTensor && !each.is_weak && torch.IsPlain(each.value) &&
        torch.RequiresGrad(each.value)) {
      each.requires_grad = true;
      each.value = CallMethod(each.value, torch.names.detach);
    }
  }
}

// Any object may come to refer to the call's result, whose hook has the call. The garbage collector
// could not see that cycle.
void KeptCall::KeepForBackward(const Torch& torch, std::shared_ptr<Allowance> allowance) {
  const uint64_t bytes = Bytes(torch);
  const bool is_allowed = allowance->used + bytes <= allowance->limit;
  if (is_allowed) {
    allowance_ = std::move(allowance);
    allowance_->used += allowed_bytes_ = bytes;
    Detach(torch);
  }
  for (Argument& each : arguments_) {
    const bool is_weakened = each.kind == Argument::Kind::kTensor
                                 ? !is_allowed && !torch.IsParameter(each.value)
                                 : each.value && IsOfPythonClass(each.value);
    if (!is_weakened || each.is_weak) continue;
    if (PyObject* weak = PyWeakref_NewRef(each.value.ptr(), nullptr)) {
      each.value = nb::steal(weak);
      each.is_weak = true;
    } else {
      PyErr_Clear();  // As for a named tuple, which cannot change.
    }
  }
}

void KeptCall::Release() {
  if (const auto allowance = std::exchange(allowance_, nullptr)) allowance->used -= allowed_bytes_;
  function.reset();
  context.reset();
  // Freeing a tensor may run any code.
  const auto arguments = std::exchange(arguments_, {});
  const auto given = std::exchange(gradients, {});
}

nb::object KeptCall::Arguments(const Torch& torch) const {
  if (is_released()) return nb::none();
  size_t next = 0;
  const nb::object args = Rebuild(torch, next);
  if (!args) return nb::none();
  const nb::object kwargs = next < arguments_.size() ? Rebuild(torch, next) : nb::dict();
  return kwargs ? nb::object(nb::make_tuple(args, kwargs)) : nb::none();
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as Add has gone.
nb::object KeptCall::Rebuild(const Torch& torch, size_t& next) const {
  using enum Argument::Kind;
  const Argument& argument = arguments_[next++];
  if (argument.kind == kOther || argument.kind == kTensor) {
    nb::object value = argument.is_weak ? Call(argument.value) : argument.value;
    if ((argument.is_weak && value.is_none()) ||
        (argument.kind == kTensor && torch.VersionOf(value) != argument.version_or_items)) {
      return {};
    }
    if (!argument.requires_grad) return value;
    return CallMethod(value, torch.names.detach).attr("requires_grad_")();
  }
  nb::list items;
  nb::dict by_key;
  for (int64_t i = 0; i < argument.version_or_items; ++i) {
    const nb::object key = arguments_[next].key;
    const nb::object item = Rebuild(torch, next);
    if (!item) return {};
    if (key) {
      by_key[key] = item;
    } else {
      items.append(item);
    }
  }
  if (argument.kind == kDict) return by_key;
  return argument.kind == kList ? nb::object(items) : nb::tuple(items);
}

}  // namespace healthpill::python
