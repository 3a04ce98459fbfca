// Reads the contents of a rank's file, which list its sections.
#pragma once

#include <vector>

#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/files/frames.h"

namespace healthpill::files {

// In their order, from the file's start. Frames that are not listed yet follow the last. There are
// none if the file has no contents, or if any of those are damaged.
std::vector<v1::Section> ReadContents(FrameReader& frames);

}  // namespace healthpill::files
