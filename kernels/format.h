// How each dtype's bits spell a number.
//
// A format has `Stored`, the type in memory, `Value`, the narrowest of float, double and the 64-bit
// integers that holds all its numbers exactly, and `Decode` from one to the other.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/dtype.h"
#include "kernels/host_device.h"

namespace healthpill {

// Where a floating-point format keeps its non-finite values.
enum class Specials {
  kIeee,               // The top exponent holds Inf and NaN.
  kNanAtTop,           // "fn": no Inf, and only the top code of each sign is NaN.
  kNanAtNegativeZero,  // "fnuz": no Inf, and the code of -0 is NaN.
};

template <class Bits, int kMantissa, int kBias, Specials kWhere = Specials::kIeee>
struct FloatFormat {
  using Stored = Bits;
  using Value = std::conditional_t<sizeof(Bits) == 8, double, float>;

  static constexpr bool kFloating = true;
  static constexpr Specials kSpecials = kWhere;
  static constexpr Bits kMagnitudeMask = std::numeric_limits<Bits>::max() >> 1;
  static constexpr Bits kSignBit = kMagnitudeMask + 1;
  static constexpr Bits kOne = Bits{kBias} << kMantissa;
  static constexpr Bits kSmallestNormal = Bits{1} << kMantissa;
  static constexpr Bits kInfinity = kMagnitudeMask >> kMantissa << kMantissa;  // If kIeee.
  static constexpr Bits kLargestFinite = kWhere == Specials::kIeee       ? kInfinity - 1
                                         : kWhere == Specials::kNanAtTop ? kMagnitudeMask - 1
                                                                         : kMagnitudeMask;

  // A narrow format's exponent and mantissa, moved left by kWidenShift, are a float that differs
  // from the value only by the factor kWidenScale. That holds for denormals too.
  static constexpr int kWidenShift = 23 - kMantissa;
  static constexpr float kWidenScale =
      sizeof(Bits) < 4 ? std::bit_cast<float>(uint32_t{254U - kBias} << 23) : 1;

  static HEALTHPILL_HOST_DEVICE bool IsFinite(Bits bits) {
    if constexpr (kWhere == Specials::kNanAtNegativeZero) return bits != kSignBit;
    return (bits & kMagnitudeMask) <= kLargestFinite;
  }

  static HEALTHPILL_HOST_DEVICE Value Decode(Bits bits) {
    if constexpr (sizeof(Bits) == sizeof(Value)) {
      return std::bit_cast<Value>(bits);
    } else if constexpr (kBias == 127) {  // bfloat16 is the top half of a float.
      return std::bit_cast<float>(uint32_t{bits} << 16);
    } else {
      const uint32_t magnitude = bits & kMagnitudeMask;
      const bool infinite = kWhere == Specials::kIeee && magnitude == kInfinity;
      const float value = IsFinite(bits)
                              ? std::bit_cast<float>(magnitude << kWidenShift) * kWidenScale
                          : infinite ? std::numeric_limits<float>::infinity()
                                     : std::numeric_limits<float>::quiet_NaN();
      return (bits & kSignBit) != 0 ? -value : value;
    }
  }
};

// An integer in the low `kBits` bits of an `Int`. The bits above them mean nothing.
template <class Int, int kBits = 8 * sizeof(Int)>
struct IntegerFormat {
  using Stored = Int;
  using Value = std::conditional_t<sizeof(Int) <= 2, float,
                                   std::conditional_t<sizeof(Int) == 4, double, Int>>;

  static constexpr bool kFloating = false;
  static constexpr int kSpareBits = 8 * sizeof(Int) - kBits;

  static HEALTHPILL_HOST_DEVICE Value Decode(Int bits) {
    return static_cast<Value>(static_cast<Int>(bits << kSpareBits) >> kSpareBits);
  }
};

// Any byte but zero is true.
struct BoolFormat {
  using Stored = uint8_t;
  using Value = float;

  static constexpr bool kFloating = false;

  static HEALTHPILL_HOST_DEVICE Value Decode(uint8_t bits) { return bits != 0 ? 1 : 0; }
};

using Float64Format = FloatFormat<uint64_t, 52, 1023>;
using Float32Format = FloatFormat<uint32_t, 23, 127>;
using Float16Format = FloatFormat<uint16_t, 10, 15>;
using BFloat16Format = FloatFormat<uint16_t, 7, 127>;

// Returns `visit(Format{})` for the format of a numeric dtype's values.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // The visitor may be for the host alone, or the device alone.
#endif
template <class Visitor>
HEALTHPILL_HOST_DEVICE auto VisitFormat(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kComplex128:
      return visit(Float64Format{});
    case DType::kFloat32:
    case DType::kComplex64:
      return visit(Float32Format{});
    case DType::kFloat16:
      return visit(Float16Format{});
    case DType::kBFloat16:
      return visit(BFloat16Format{});
    case DType::kFloat8E5M2:
      return visit(FloatFormat<uint8_t, 2, 15>{});
    case DType::kFloat8E4M3FN:
      return visit(FloatFormat<uint8_t, 3, 7, Specials::kNanAtTop>{});
    case DType::kFloat8E4M3FNUZ:
      return visit(FloatFormat<uint8_t, 3, 8, Specials::kNanAtNegativeZero>{});
    case DType::kFloat8E4M3B11FNUZ:
      return visit(FloatFormat<uint8_t, 3, 11, Specials::kNanAtNegativeZero>{});
    case DType::kFloat8E5M2FNUZ:
      return visit(FloatFormat<uint8_t, 2, 16, Specials::kNanAtNegativeZero>{});
    case DType::kInt4:
      return visit(IntegerFormat<int8_t, 4>{});
    case DType::kInt8:
    case DType::kQInt8:
      return visit(IntegerFormat<int8_t>{});
    case DType::kInt16:
    case DType::kQInt16:
      return visit(IntegerFormat<int16_t>{});
    case DType::kInt32:
    case DType::kQInt32:
      return visit(IntegerFormat<int32_t>{});
    case DType::kInt64:
      return visit(IntegerFormat<int64_t>{});
    case DType::kUInt4:
      return visit(IntegerFormat<uint8_t, 4>{});
    case DType::kUInt8:
    case DType::kQUInt8:
      return visit(IntegerFormat<uint8_t>{});
    case DType::kUInt16:
    case DType::kQUInt16:
      return visit(IntegerFormat<uint16_t>{});
    case DType::kUInt32:
      return visit(IntegerFormat<uint32_t>{});
    case DType::kUInt64:
      return visit(IntegerFormat<uint64_t>{});
    default:
      return visit(BoolFormat{});
  }
}

}  // namespace healthpill
