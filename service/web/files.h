// The contents of static/, which are part of the program.
#pragma once

#include <string_view>
#include <vector>

namespace healthpill::web {

struct File {
  std::string_view name;
  std::string_view bytes;
};

std::vector<File> Files();

}  // namespace healthpill::web
