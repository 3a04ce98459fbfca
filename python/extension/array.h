// A DLPack tensor, in the kernels' terms.
#pragma once

#include <nanobind/ndarray.h>

#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/strided.h"

namespace healthpill::python {

using Array = nanobind::ndarray<nanobind::ro>;

// `dtype_name`, unless it is empty, names a type of the same width that DLPack or NumPy lacks.
absl::StatusOr<Runs> RunsOf(const Array& array, std::string_view dtype_name);

// Fails for memory that neither the host nor CUDA can read.
absl::StatusOr<bool> IsOnGpu(const Array& array);

}  // namespace healthpill::python
