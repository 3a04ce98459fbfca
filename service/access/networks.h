// Ranges of IP addresses.
#pragma once

#include <bitset>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace healthpill::access {

class Network {
 public:
  // "10.0.0.0/8", "fd00::/8", or one address.
  static absl::StatusOr<Network> Parse(const std::string& text);

  // False for text that is no IP address.
  bool Contains(const std::string& address) const;

 private:
  using Bits = std::bitset<128>;  // IPv4 as IPv6 maps it.

  Network(Bits address, size_t free_bits) : prefix_(address >> free_bits), free_bits_(free_bits) {}

  static std::optional<Bits> ParseAddress(const std::string& text);

  Bits prefix_;
  size_t free_bits_;
};

// Of an IP address.
bool IsLoopback(const std::string& address);

}  // namespace healthpill::access
