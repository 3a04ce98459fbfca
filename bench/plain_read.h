// The baseline that no kernel can beat.
#pragma once

#include <cstdint>

#include "kernels/slice_reader.h"

namespace healthpill::bench {

// ORs the bytes together, with the widest loads that the machine has. The size is a multiple of
// 256.
uint64_t PlainRead(Slice bytes);

}  // namespace healthpill::bench
