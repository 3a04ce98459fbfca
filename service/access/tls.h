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

// Names the PEM file by which a client checks a server, in place of the system's authorities.
inline constexpr const char* kCaFileVariable = "HEALTHPILL_CA_FILE";

}  // namespace healthpill::access
