// The frames of a rank's file. docs/files.md has the format.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "service/recorder/trainer.h"

namespace healthpill::recorder {

inline constexpr size_t kFrameHeaderBytes = 20;

// Adds this process and the time to what a trainer says of itself.
Trainer InThisProcess(Trainer trainer);

// Of an encoded batch. A shorter frame is padded to `least_bytes`.
std::string FrameOf(std::string_view batch, size_t least_bytes = 0);

}  // namespace healthpill::recorder
