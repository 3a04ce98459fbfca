#include "python/extension/array.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/str_cat.h"

namespace healthpill::python {
namespace {

// DLDataTypeCode and DLDeviceType.
enum Code : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6,
  kE4M3B11FNUZ = 9,
  kE4M3FN = 10,
  kE4M3FNUZ = 11,
  kE5M2 = 12,
  kE5M2FNUZ = 13,
};
enum DeviceType : uint8_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };

// The width tells those of one code apart.
constexpr auto kCodes = std::to_array<std::pair<Code, DType>>({
    {kFloat, DType::kFloat32},
    {kBFloat, DType::kBFloat16},
    {kFloat, DType::kFloat16},
    {kFloat, DType::kFloat64},
    {kE5M2, DType::kFloat8E5M2},
    {kE4M3FN, DType::kFloat8E4M3FN},
    {kE4M3FNUZ, DType::kFloat8E4M3FNUZ},
    {kE4M3B11FNUZ, DType::kFloat8E4M3B11FNUZ},
    {kE5M2FNUZ, DType::kFloat8E5M2FNUZ},
    {kInt, DType::kInt8},
    {kInt, DType::kInt16},
    {kInt, DType::kInt32},
    {kInt, DType::kInt64},
    {kUInt, DType::kUInt8},
    {kUInt, DType::kUInt16},
    {kUInt, DType::kUInt32},
    {kUInt, DType::kUInt64},
    {kBool, DType::kBool},
    {kComplex, DType::kComplex64},
    {kComplex, DType::kComplex128},
});

std::optional<DType> FromDlpack(nanobind::dlpack::dtype dtype) {
  const auto* found = std::ranges::find_if(kCodes, [&](const auto& entry) {
    return entry.first == dtype.code && 8 * ElementBytes(entry.second) == dtype.bits;
  });
  return found != kCodes.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace

absl::StatusOr<Runs> RunsOf(const Array& array, std::string_view dtype_name) {
  const nanobind::dlpack::dtype exported = array.dtype();
  const std::optional<DType> dtype =
      dtype_name.empty() ? FromDlpack(exported) : ParseDType(dtype_name);
  if (!dtype || !IsNumeric(*dtype) || 8 * ElementBytes(*dtype) != exported.bits ||
      exported.lanes != 1) {
    return absl::InvalidArgumentError(
        dtype_name.empty() ? absl::StrCat("DLPack's dtype ", exported.code, " of ", exported.bits,
                                          " bits has no pill")
                           : absl::StrCat("the dtype ", std::string(dtype_name), " has no pill"));
  }
  if (array.data() == nullptr && array.size() > 0) {
    return absl::InvalidArgumentError("the tensor has no memory of its own");
  }
  return Runs(array.data(), *dtype, {array.shape_ptr(), array.ndim()},
              {array.stride_ptr(), array.ndim()});
}

absl::StatusOr<bool> IsOnGpu(const Array& array) {
  const int type = array.device_type();
  if (type == kCpu || type == kCudaHost) return false;
  if (type == kCuda || type == kCudaManaged) return true;
  return absl::InvalidArgumentError(
      absl::StrCat("DLPack's device type ", type, " is neither the CPU nor CUDA"));
}

}  // namespace healthpill::python
