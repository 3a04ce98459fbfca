// A 64-bit hash that is the same in every process and release, because stores hold its values.
#pragma once

#include <cstdint>
#include <string_view>

namespace healthpill {

// FNV-1a over text and whole numbers, with SplitMix64's finalizer so that sums of fingerprints are
// as good as fingerprints.
template <class... Parts>
uint64_t Fingerprint(const Parts&... parts) {
  uint64_t hash = 0xCBF29CE484222325;
  const auto add = [&]<class Part>(const Part& part) {
    constexpr uint64_t kPrime = 0x100000001B3;
    if constexpr (std::is_convertible_v<Part, std::string_view>) {
      const std::string_view text = part;
      for (const unsigned char byte : text) hash = (hash ^ byte) * kPrime;
      hash ^= text.size();
    } else {
      hash ^= static_cast<uint64_t>(part);
    }
    hash = (hash ^ (hash >> 30)) * 0xBF58476D1CE4E5B9;
    hash = (hash ^ (hash >> 27)) * 0x94D049BB133111EB;
    hash ^= hash >> 31;
  };
  (add(parts), ...);
  return hash;
}

}  // namespace healthpill
