#include "kernels/dtype.h"

#include <algorithm>
#include <array>

#include "kernels/format.h"

namespace healthpill {
namespace {

// In the order of the enum.
constexpr auto kNames = std::to_array<std::string_view>({"float64",
                                                         "float32",
                                                         "float16",
                                                         "bfloat16",
                                                         "float8_e5m2",
                                                         "float8_e4m3fn",
                                                         "float8_e4m3fnuz",
                                                         "float8_e4m3b11fnuz",
                                                         "float8_e5m2fnuz",
                                                         "int4",
                                                         "int8",
                                                         "int16",
                                                         "int32",
                                                         "int64",
                                                         "uint4",
                                                         "uint8",
                                                         "uint16",
                                                         "uint32",
                                                         "uint64",
                                                         "qint8",
                                                         "qint16",
                                                         "qint32",
                                                         "quint8",
                                                         "quint16",
                                                         "bool",
                                                         "complex64",
                                                         "complex128",
                                                         "string",
                                                         "resource",
                                                         "variant"});
static_assert(kNames.size() == static_cast<size_t>(DType::kVariant) + 1);

constexpr auto kNumericDTypes = [] {
  std::array<DType, static_cast<size_t>(DType::kString)> dtypes{};
  for (size_t i = 0; i < dtypes.size(); ++i) dtypes[i] = static_cast<DType>(i);
  return dtypes;
}();

}  // namespace

std::span<const DType> NumericDTypes() { return kNumericDTypes; }

std::string_view Name(DType dtype) { return kNames[static_cast<size_t>(dtype)]; }

std::optional<DType> ParseDType(std::string_view name) {
  const auto* found = std::find(kNames.begin(), kNames.end(), name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<DType>(found - kNames.begin());
}

double LargestFinite(DType dtype) {
  return VisitFormat(dtype, []<class Format>(Format) -> double {
    if constexpr (Format::kFloating) return Format::Decode(Format::kLargestFinite);
    return 0;
  });
}

size_t ElementBytes(DType dtype) { return ValueBytes(dtype) * (IsComplex(dtype) ? 2 : 1); }

size_t ValueBytes(DType dtype) {
  return VisitFormat(dtype, []<class Format>(Format) { return sizeof(typename Format::Stored); });
}

}  // namespace healthpill
