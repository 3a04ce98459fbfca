// A call of an op or a block, kept until it is known whether it failed.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "python/extension/torch/api.h"
#include "service/recorder/ops/value.h"

namespace healthpill::python {

// What the calls that wait for a backward pass may keep alive, all together.
struct Allowance {
  uint64_t limit = 0;  // With none, no call is kept at all.
  uint64_t used = 0;
};

// Needs the GIL, and no torch function mode may be in force.
class KeptCall : public recorder::HeldCall {
 public:
  // `kwargs` may be null. `context` is what _torch/context.py gave before the call.
  KeptCall(const Torch& torch, nb::handle function, const nb::tuple& args, nb::handle kwargs,
           nb::object context);
  KeptCall(const KeptCall&) = delete;
  KeptCall& operator=(const KeptCall&) = delete;
  ~KeptCall() override { KeptCall::Release(); }

  // All that a tape of PyTorch's holds are of this class.
  static std::shared_ptr<KeptCall> From(const std::shared_ptr<HeldCall>& held) {
    return std::static_pointer_cast<KeptCall>(held);
  }

  // Of the tensors among its arguments.
  uint64_t Bytes(const Torch& torch) const;

  // From now on it keeps no graph of autograd's alive.
  void Detach(const Torch& torch);

  // Detaches it; or past the allowance, keeps its tensors only as long as something else does.
  void KeepForBackward(const Torch& torch, std::shared_ptr<Allowance> allowance);

  void Release() override;
  bool is_released() const { return !function; }

  // Its `args` and `kwargs`, or None if a tensor among them has been overwritten or freed.
  nb::object Arguments(const Torch& torch) const;

  nb::object function;  // For a block, a weak reference to the module, which has our hooks.
  nb::object context;
  const recorder::Function* op = nullptr;  // Null for a block, as is the site.
  const recorder::Site* site = nullptr;
  std::vector<nb::object> gradients;  // Of its outputs. None for one that has not come.
  bool lacks_cache = false;

 private:
  // A tuple, list or dict is taken apart, since the call may change it. Its items follow it.
  struct Argument {
    enum class Kind : uint8_t { kOther, kTensor, kTuple, kList, kDict };

    nb::object key;  // Null unless it is in a dict.
    nb::object value;
    Kind kind = Kind::kOther;
    bool is_weak = false;
    bool requires_grad = false;  // Set when it is detached.
    int64_t version_or_items = 0;
  };

  void Add(const Torch& torch, nb::handle key, nb::handle value, int depth);
  // Null if it is lost. It moves `next` past the argument's items.
  nb::object Rebuild(const Torch& torch, size_t& next) const;

  absl::InlinedVector<Argument, 4> arguments_;  // `args`, and then any `kwargs`.
  std::shared_ptr<Allowance> allowance_;
  uint64_t allowed_bytes_ = 0;
};

}  // namespace healthpill::python
