// A test tensor in a GPU's memory.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/cuda/in_place.h"
#include "kernels/cuda/runtime.h"
#include "tests/kernels/cases.h"

namespace healthpill::cuda {

// On the current device. The allocation ends with the tensor, so a sanitizer sees any overrun.
class Resident {
 public:
  explicit Resident(const Case& tensor, size_t offset_in_values = 0)
      : offset_(offset_in_values * ValueBytes(tensor.dtype)),
        bytes_(tensor.bytes.size()),
        dtype_(tensor.dtype),
        staging_(PinnedMemory::Allocate(bytes_ + 1).value()),
        memory_(AllocateOnDevice(std::max<size_t>(1, offset_ + bytes_)).value()) {
    StartUpload(tensor, nullptr);
    EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
  }

  // Overwrites the tensor with another of its size, in the order of `stream`.
  void StartUpload(const Case& tensor, cudaStream_t stream) {
    if (bytes_ == 0) return;
    std::copy(tensor.bytes.begin(), tensor.bytes.end(), staging_.get());
    EXPECT_EQ(cudaMemcpyAsync(memory_.get() + offset_, staging_.get(), bytes_,
                              cudaMemcpyHostToDevice, stream),
              cudaSuccess);
  }

  DeviceTensor tensor() const { return {memory_.get() + offset_, bytes_, dtype_}; }

 private:
  size_t offset_;
  size_t bytes_;
  DType dtype_;
  PinnedMemory staging_;
  DeviceMemory memory_;
};

}  // namespace healthpill::cuda
