// Names the arithmetic behind an origin.
#pragma once

#include <string>

#include "service/analysis/origin.h"

namespace healthpill::analysis {

// Empty unless op and inputs make it plain.
std::string Why(const Origin& origin, bool is_first_step);

}  // namespace healthpill::analysis
