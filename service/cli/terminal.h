// Where a command prints.
#pragma once

#include <ostream>

namespace healthpill::cli {

struct Terminal {
  std::ostream& out;
  std::ostream& notes;  // For remarks that must stay out of a pipe.
  bool colour = false;
};

}  // namespace healthpill::cli
