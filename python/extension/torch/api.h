// The calls that we make to PyTorch, all by way of Python: nothing here links against libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "service/recorder/tensor_view.h"

namespace healthpill::python {

namespace nb = nanobind;

// Calls a method or a function that takes no arguments. nanobind's way is slower.
nb::object CallMethod(nb::handle object, nb::handle name);
nb::object Call(nb::handle function);

// Calls a method of a weak reference's object, and gives None if that is gone. We refer weakly to
// whatever has the model, since the garbage collector cannot see a cycle through our objects.
template <class... Arguments>
nb::object CallOwner(nb::handle weak, const char* method, Arguments&&... arguments) {
  const nb::object owner = Call(weak);
  return owner.is_none() ? owner : owner.attr(method)(std::forward<Arguments>(arguments)...);
}

inline bool IsTrue(const nb::object& flag) { return flag.ptr() == Py_True; }

// Reads one property of a class's objects, without looking up its name each time.
class Property {
 public:
  Property(nb::handle type, nb::handle name);
  nb::object operator()(nb::handle object) const;

 private:
  nb::object descriptor_;
  descrgetfunc get_;
};

// _torch/compat.py gives all of it. Every call needs the GIL, and may throw a nb::python_error.
class Torch {
 public:
  Torch(const nb::module_& compat, nb::object tensors_in);

  bool IsTensor(nb::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) != 0;
  }
  // Neither a parameter nor any other subclass.
  bool IsPlain(nb::handle object) const { return object.type().is(plain_type); }
  bool IsParameter(nb::handle object) const { return object.type().is(parameter_type); }

  // What has this rank's values of a DTensor, or of a collective's result. Any other is its own.
  nb::object Inner(nb::handle tensor) const {
    return IsPlain(tensor) || IsParameter(tensor) ? nb::borrow(tensor) : inner_of_(tensor);
  }

  bool IsFloating(nb::handle tensor) const;
  bool IsFloat16(nb::handle tensor) const { return dtype_(tensor).is(float16); }
  bool RequiresGrad(nb::handle tensor) const { return IsTrue(requires_grad_(tensor)); }
  nb::object GradFn(nb::handle tensor) const { return grad_fn_(tensor); }
  nb::object Base(nb::handle tensor) const { return base_(tensor); }

  // It rises with each op in place. A tensor of inference mode has none.
  static constexpr int64_t kNoVersion = -1;
  int64_t VersionOf(nb::handle tensor) const;

  // Zero for a sparse tensor.
  uint64_t BytesOf(nb::handle tensor) const;

  // Nothing for a nested tensor or a subclass.
  std::optional<recorder::Sizes> ShapeOf(nb::handle tensor) const;

  // Nothing if DLPack would not show the tensor's values. It leaves the stream unset.
  std::optional<recorder::TensorView> ViewOf(nb::handle tensor) const;

  // This thread's, on that GPU.
  uintptr_t StreamOf(int device) const { return nb::cast<uintptr_t>(stream_of(device)); }
  // The same, on the tensor's GPU if it has one.
  std::optional<uintptr_t> StreamFor(nb::handle tensor) const;

  // As `register_hook`, whose handle costs more than all the rest and is not needed.
  void AddGradientHook(nb::handle tensor, nb::handle grad_fn, nb::handle hook) const;

  // For as long as it lives, no torch function mode or subclass sees a call.
  class WithoutModes {
   public:
    explicit WithoutModes(const Torch& torch);
    WithoutModes(const WithoutModes&) = delete;
    WithoutModes& operator=(const WithoutModes&) = delete;
    ~WithoutModes();

   private:
    const Torch& torch_;
    nb::object guard_;
  };

  struct Names {
    explicit Names(nb::handle private_names);

    nb::str backward_hooks, register_hook_dict;
    nb::str cpu, cuda, data_ptr, detach, enter, exit, get_device, grad, is_conj, is_inference,
        is_neg, is_nested, nbytes, next_functions, register_hook, shape, storage_offset, training,
        untyped_storage;
  };

  const Names names;
  const nb::object is_grad_enabled, is_tracing, is_in_functorch, is_autocasting, autocast_dtype,
      graph_task_id, current_node;
  const nb::object unwrapped, tensors_in, boolean, float16, parameter_type;

  // A test may stand in for a GPU with these. With `to_dlpack` set, every tensor goes by a capsule.
  nb::object plain_type, to_dlpack, stream_of;

  // While a CUDA graph is captured, a launch on another stream would have to be joined.
  bool is_capturing = false;

 private:
  struct ExchangeApi;

  bool IsFreed(nb::handle tensor) const;

  const nb::object tensor_, hook_table_type_, disable_modes_, inner_of_;
  const Property version_, base_, dtype_, grad_fn_, is_cpu_, nbytes_, requires_grad_;
  const ExchangeApi* exchange_api_ = nullptr;

  // These save calls to a tensor's methods, each of which lets go of the GIL and takes it again.
  mutable absl::flat_hash_map<PyObject*, bool> is_floating_;  // By dtype, which lives for ever.
  mutable bool has_met_inference_ = false;
};

}  // namespace healthpill::python
