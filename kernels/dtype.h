// The element types of tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace healthpill {

// All are little-endian. A 4-bit integer takes the low half of a byte of its own.
enum class DType : uint8_t {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E5M2,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E4M3B11FNUZ,
  kFloat8E5M2FNUZ,
  kInt4,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt4,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kQInt8,
  kQInt16,
  kQInt32,
  kQUInt8,
  kQUInt16,
  kBool,
  kComplex64,
  kComplex128,
  // These hold no numbers, and so have no pill.
  kString,
  kResource,
  kVariant,
};

constexpr bool IsNumeric(DType dtype) { return dtype < DType::kString; }
constexpr bool IsComplex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}
constexpr bool IsFloating(DType dtype) {
  return dtype <= DType::kFloat8E5M2FNUZ || IsComplex(dtype);
}
constexpr bool IsInteger(DType dtype) { return dtype >= DType::kInt4 && dtype <= DType::kUInt64; }

std::span<const DType> NumericDTypes();

// The name that NumPy and ml_dtypes use, such as "float8_e4m3fn".
std::string_view Name(DType dtype);
std::optional<DType> ParseDType(std::string_view name);

// The largest finite value of a floating-point type.
double LargestFinite(DType dtype);

// Bytes in one element of a numeric type.
size_t ElementBytes(DType dtype);

// Bytes in one value as a pill counts them: half an element for a complex type.
size_t ValueBytes(DType dtype);

}  // namespace healthpill
