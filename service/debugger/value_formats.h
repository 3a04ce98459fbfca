// A value as text, and as a file for NumPy.
#pragma once

#include <string>

#include "service/debugger/value.h"

namespace healthpill::debugger {

// The nth element, with the fewest digits that tell it from its neighbours.
std::string ElementText(const Value& value, int64_t n);

// In nested brackets. Like NumPy, it leaves out the middle of a large tensor.
std::string ToText(const Value& value);

// A type that NumPy lacks becomes float32 or int8, which hold its values exactly.
std::string ToNpy(const Value& value);

}  // namespace healthpill::debugger
