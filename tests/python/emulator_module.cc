// Lets Python put tensors on the emulator's GPUs, and hold or break those.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>
#include <vector>

#include "kernels/cuda/runtime.h"
#include "tests/emulator/emulator.h"

namespace healthpill::emulator {
namespace {

namespace nb = nanobind;

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// Never freed.
uintptr_t Upload(const nb::bytes& bytes, int device) {
  const cuda::DeviceScope scope(cuda::Context::Open(device).value());
  const cuda::PinnedMemory staging = cuda::PinnedMemory::Allocate(bytes.size()).value();
  std::memcpy(staging.get(), bytes.c_str(), bytes.size());
  std::byte* memory = cuda::AllocateOnDevice(bytes.size()).value().release();
  Check(cudaMemcpyAsync(memory, staging.get(), bytes.size(), cudaMemcpyHostToDevice, nullptr));
  Check(cudaStreamSynchronize(nullptr));
  return reinterpret_cast<uintptr_t>(memory);
}

uintptr_t NewStream(int device) {
  const cuda::DeviceScope scope(cuda::Context::Open(device).value());
  return reinterpret_cast<uintptr_t>(cuda::CreateStream().value().release());
}

nb::ndarray<> Float32View(uintptr_t address, int device, const std::vector<size_t>& shape,
                          const std::vector<int64_t>& strides) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(address),
          shape.size(),
          shape.data(),
          nb::handle(),
          strides.data(),
          nb::dtype<float>(),
          nb::device::cuda::value,
          device};
}

void Define(nb::module_& module) {
  module.def("upload", Upload);
  module.def("new_stream", NewStream);
  module.def("float32_view", Float32View, nb::rv_policy::reference);
  module.def("hold", Hold);
  module.def("break_call", [](int64_t nth) { InjectFault(nth, Fault::kSticky); });
  module.def("launches", [] { return CurrentUsage().launches; });
  module.def("allocations", [] { return CurrentUsage().allocations; });
  module.def("devices_with_a_context", [] { return CurrentUsage().devices_with_a_context; });
}

}  // namespace
}  // namespace healthpill::emulator

NB_MODULE(emulator, module) { healthpill::emulator::Define(module); }  // NOLINT
