// The most that a server takes. Each is far above real use, and docs/limits.md lists them all.
#pragma once

#include <cstddef>

namespace healthpill {

inline constexpr size_t kMaxNameBytes = 4096;  // Of a tensor, a device, a run or a path.
inline constexpr size_t kMaxDimensions = 254;  // TensorFlow's own limit.

}  // namespace healthpill
