// A framework's tensor, as the kernels need to know it.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/dtype.h"
#include "kernels/rows.h"
#include "service/model/spike.h"
#include "service/recorder/reading.h"

namespace healthpill::recorder {

// When a tensor is news, so that the tensors that led to it are worth reading.
struct Trigger {
  Kinds usual = 0;  // Any other kind of non-finite value trips it, and has its rows found.
  double leap = std::numeric_limits<double>::infinity();  // So does a finite magnitude this large.

  bool IsTrippedBy(const Pill& pill) const {
    return (KindsIn(pill) & ~usual) != 0 || Magnitude(pill) >= leap;
  }
};

// It owns nothing. A GPU's memory may be reused once the read is queued, by later work on `stream`.
struct TensorView {
  static constexpr int kCpu = -1;

  const void* data = nullptr;  // The element at index zero.
  DType dtype = DType::kFloat32;
  Sizes shape;
  Sizes strides;  // In elements.
  int device = kCpu;
  uintptr_t stream = 0;
  Trigger trigger;

  uint64_t count() const {
    uint64_t elements = 1;
    for (const int64_t size : shape) elements *= size;
    return elements;
  }

  uint64_t bytes() const { return count() * ElementBytes(dtype); }

  // In bytes, from the first element to the end of the last. No stride may be negative.
  uint64_t extent() const {
    uint64_t elements = 1;
    for (size_t i = 0; i < shape.size(); ++i) elements += (shape[i] - 1) * strides[i];
    return count() == 0 ? 0 : elements * ElementBytes(dtype);
  }
};

}  // namespace healthpill::recorder
