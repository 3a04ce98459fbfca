#include "python/extension/torch/api.h"

#include <nanobind/ndarray.h>

#include <array>
#include <cstddef>

#include "python/extension/read.h"

namespace healthpill::python {
namespace {

nb::object Checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::str Interned(const char* name) { return nb::steal<nb::str>(PyUnicode_InternFromString(name)); }

nb::str Interned(nb::handle names, const char* key) {
  return Interned(nb::cast<nb::str>(names[key]).c_str());
}

// PyTorch has an error of its own for each kind of tensor that it cannot export. Call it in
// the handler.
void Swallow(const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
}

}  // namespace

nb::object CallMethod(nb::handle object, nb::handle name) {
  return Checked(PyObject_CallMethodObjArgs(object.ptr(), name.ptr(), nullptr));
}

nb::object Call(nb::handle function) { return Checked(PyObject_CallNoArgs(function.ptr())); }

Property::Property(nb::handle type, nb::handle name)
    : descriptor_(nb::getattr(type, name)),
      get_(reinterpret_cast<descrgetfunc>(
          PyType_GetSlot(Py_TYPE(descriptor_.ptr()), Py_tp_descr_get))) {}

nb::object Property::operator()(nb::handle object) const {
  return Checked(get_(descriptor_.ptr(), object.ptr(), object.type().ptr()));
}

// DLPackExchangeAPI, of major version 1.
struct Torch::ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* earlier_api;
  std::array<const void*, 3> managed_tensor_functions;
  int (*describe)(void* object, nb::dlpack::dltensor* out);
};

Torch::Names::Names(nb::handle private_names)
    : backward_hooks(Interned(private_names, "backward_hooks")),
      register_hook_dict(Interned(private_names, "register_hook_dict")),
      cpu(Interned("cpu")),
      cuda(Interned("cuda")),
      data_ptr(Interned("data_ptr")),
      detach(Interned("detach")),
      enter(Interned("__enter__")),
      exit(Interned("__exit__")),
      get_device(Interned("get_device")),
      grad(Interned("grad")),
      is_conj(Interned("is_conj")),
      is_inference(Interned("is_inference")),
      is_neg(Interned("is_neg")),
      is_nested(Interned("is_nested")),
      nbytes(Interned("nbytes")),
      next_functions(Interned("next_functions")),
      register_hook(Interned("register_hook")),
      shape(Interned("shape")),
      storage_offset(Interned("storage_offset")),
      training(Interned("training")),
      untyped_storage(Interned("untyped_storage")) {}

Torch::Torch(const nb::module_& compat, nb::object tensors_in)
    : names(compat.attr("TENSOR_ATTRIBUTES")),
      is_grad_enabled(compat.attr("is_grad_enabled")),
      is_tracing(compat.attr("is_tracing")),
      is_in_functorch(compat.attr("is_in_functorch")),
      is_autocasting(compat.attr("is_autocasting")),
      autocast_dtype(compat.attr("autocast_dtype")),
      graph_task_id(compat.attr("graph_task_id")),
      current_node(compat.attr("current_node")),
      unwrapped(compat.attr("unwrapped")),
      tensors_in(std::move(tensors_in)),
      boolean(compat.attr("boolean")),
      float16(compat.attr("float16")),
      parameter_type(compat.attr("Parameter")),
      plain_type(compat.attr("Tensor")),
      to_dlpack(compat.attr("to_dlpack")),
      stream_of(compat.attr("stream_of")),
      tensor_(plain_type),
      hook_table_type_(nb::module_::import_("collections").attr("OrderedDict")),
      disable_modes_(compat.attr("without_modes")),
      inner_of_(compat.attr("inner_of")),
      version_(tensor_, Interned(compat.attr("TENSOR_ATTRIBUTES"), "version")),
      base_(tensor_, Interned(compat.attr("TENSOR_ATTRIBUTES"), "base")),
      dtype_(tensor_, nb::str("dtype")),
      grad_fn_(tensor_, nb::str("grad_fn")),
      is_cpu_(tensor_, nb::str("is_cpu")),
      nbytes_(tensor_, names.nbytes),
      requires_grad_(tensor_, nb::str("requires_grad")) {
  const nb::object capsule = compat.attr("exchange_api");
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return;
  const auto* api =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->major_version != 1 || api->describe == nullptr) return;
  exchange_api_ = api;
  to_dlpack = nb::none();
}

bool Torch::IsFloating(nb::handle tensor) const {
  const nb::object dtype = dtype_(tensor);
  const auto [known, is_new] = is_floating_.try_emplace(dtype.ptr());
  if (is_new) {
    known->second = IsTrue(dtype.attr("is_floating_point")) || IsTrue(dtype.attr("is_complex"));
  }
  return known->second;
}

// A tensor of inference mode raises when it is asked, which is slow. Most programs have none.
int64_t Torch::VersionOf(nb::handle tensor) const try {
  if (has_met_inference_ && IsTrue(CallMethod(tensor, names.is_inference))) return kNoVersion;
  return nb::cast<int64_t>(version_(tensor));
} catch (const nb::python_error&) {
  if (!IsTrue(CallMethod(tensor, names.is_inference))) throw;
  has_met_inference_ = true;
  return kNoVersion;
}

std::optional<uintptr_t> Torch::StreamFor(nb::handle tensor) const {
  if (IsTrue(is_cpu_(tensor))) return std::nullopt;
  const int device = nb::cast<int>(CallMethod(tensor, names.get_device));
  return device >= 0 ? std::optional(StreamOf(device)) : std::nullopt;
}

uint64_t Torch::BytesOf(nb::handle tensor) const try {
  return nb::cast<uint64_t>(nbytes_(tensor));
} catch (const nb::python_error& error) {
  Swallow(error);
  return 0;
}

std::optional<recorder::Sizes> Torch::ShapeOf(nb::handle tensor) const {
  if (!IsPlain(tensor) || IsTrue(nb::getattr(tensor, names.is_nested))) return std::nullopt;
  recorder::Sizes shape;
  for (const nb::handle size : nb::borrow<nb::tuple>(nb::getattr(tensor, names.shape))) {
    shape.push_back(nb::cast<int64_t>(size));
  }
  return shape;
}

// As FSDP and offloaders do. A view into such storage has an address that is not quite null.
bool Torch::IsFreed(nb::handle tensor) const {
  if (nb::cast<int64_t>(CallMethod(tensor, names.storage_offset)) == 0) return false;
  const nb::object storage = CallMethod(tensor, names.untyped_storage);
  return nb::cast<uint64_t>(CallMethod(storage, names.nbytes)) == 0;
}

std::optional<recorder::TensorView> Torch::ViewOf(nb::handle tensor) const try {
  if (!IsPlain(tensor) && !IsParameter(tensor)) return std::nullopt;
  if (IsTrue(CallMethod(tensor, names.is_neg)) || IsFreed(tensor)) return std::nullopt;
  absl::StatusOr<recorder::TensorView> view;
  if (to_dlpack.is_none()) {
    nb::dlpack::dltensor described;
    if (exchange_api_->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
    view = python::ViewOf(described, "");
  } else if (Array array; nb::try_cast(to_dlpack(tensor), array)) {
    view = python::ViewOf(array, "");
  }
  if (!view.ok() || (IsComplex(view->dtype) && IsTrue(CallMethod(tensor, names.is_conj)))) {
    return std::nullopt;
  }
  return *std::move(view);
} catch (const nb::python_error& error) {
  Swallow(error);
  return std::nullopt;
}

void Torch::AddGradientHook(nb::handle tensor, nb::handle grad_fn, nb::handle hook) const {
  if (!IsPlain(tensor) || !nb::getattr(tensor, names.backward_hooks).is_none()) {
    tensor.attr(names.register_hook)(hook);
    return;
  }
  const nb::object table = Call(hook_table_type_);
  nb::setattr(tensor, names.backward_hooks, table);
  grad_fn.attr(names.register_hook_dict)(tensor);
  table[nb::int_(-1)] = hook;  // Handles count from zero.
}

Torch::WithoutModes::WithoutModes(const Torch& torch)
    : torch_(torch), guard_(Call(torch.disable_modes_)) {
  CallMethod(guard_, torch_.names.enter);
}

Torch::WithoutModes::~WithoutModes() {
  Py_XDECREF(PyObject_CallMethodObjArgs(guard_.ptr(), torch_.names.exit.ptr(), Py_None, Py_None,
                                        Py_None, nullptr));
}

}  // namespace healthpill::python
