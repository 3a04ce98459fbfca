// URLs as users type them.
#pragma once

#include <optional>
#include <string>

namespace healthpill::access {

// Any part may be empty, and none is percent-decoded.
struct Url {
  std::string scheme;  // In lower case.
  std::string user;    // With its ":password", if one was typed.
  std::string host;    // In lower case, and without the brackets of an IPv6 address.
  std::optional<int> port;
  std::string path;  // Starts with a slash, and does not end with one.
  std::string query;
};

// Nothing if the text is no URL, or its port is not from 1 to 65535.
std::optional<Url> ParseUrl(const std::string& text);

// "host:port", or "[host]:port" for an IPv6 address.
std::string HostAndPort(const std::string& host, int port);

// As a part of a URL. A plus is not taken for a space.
std::string PercentDecoded(const std::string& text);
std::string PercentEncoded(std::string_view text);

}  // namespace healthpill::access
