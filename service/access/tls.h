// What a port needs to speak TLS.
#pragma once

#include <filesystem>

namespace healthpill::access {

// Both are PEM files.
struct Tls {
  std::filesystem::path certificate;  // With its chain.
  std::filesystem::path key;

  bool is_set() const { return !certificate.empty(); }
};

}  // namespace healthpill::access
