#include "kernels/samples.h"

#include <cstring>
#include <random>

#include "kernels/format.h"

namespace healthpill {
namespace {

template <class Format, class Stored = typename Format::Stored>
Stored MakeValue(Pattern pattern, size_t index, uint64_t random) {
  if (pattern == Pattern::kAnyBits) return static_cast<Stored>(random);
  if constexpr (Format::kFloating) {
    constexpr bool kUnsignedZero = Format::kSpecials == Specials::kNanAtNegativeZero;
    constexpr Stored kNan = kUnsignedZero ? Format::kSignBit : Format::kMagnitudeMask;
    constexpr Stored kMask =
        Format::kSpecials == Specials::kIeee ? Format::kSignBit | Format::kInfinity : kNan;
    constexpr size_t kRow = 1024;
    if (pattern == Pattern::kAllNan) return kNan;
    if (pattern == Pattern::kMasked && index % kRow > index / kRow % kRow) return kMask;
    const Stored magnitude = Format::kOne - (random >> 1) % (4 * uint64_t{Format::kSmallestNormal});
    return magnitude | (random % 2 == 0 ? 0 : Format::kSignBit);
  } else {
    return static_cast<Stored>(random % 100 - (std::is_signed_v<Stored> ? 50 : 0));
  }
}

}  // namespace

std::vector<std::byte> MakeSample(DType dtype, Pattern pattern, size_t count, uint64_t seed) {
  std::vector<std::byte> bytes(count * ValueBytes(dtype));
  std::mt19937_64 random(seed);
  VisitFormat(dtype, [&]<class Format>(Format) {
    for (size_t i = 0; i < count; ++i) {
      const auto value = MakeValue<Format>(pattern, i, random());
      std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
    }
  });
  return bytes;
}

}  // namespace healthpill
