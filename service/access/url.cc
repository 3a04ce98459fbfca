#include "service/access/url.h"

#include <fmt/format.h>
#include <httplib.h>
#include <re2/re2.h>

#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace healthpill::access {

std::optional<Url> ParseUrl(const std::string& text) {
  static const LazyRE2 kUrl = {
      R"(\s*(?:([A-Za-z]+)://)?(?:([^/]*)@)?(?:\[([^\]]+)\]|([^\s:/?@]*))(?::(\d{1,5}))?)"
      R"((/[^/?][^?]*?)?/*(?:\?(.*?))?\s*)"};
  Url url;
  std::string ipv6;
  std::string port;
  if (!RE2::FullMatch(text, *kUrl, &url.scheme, &url.user, &ipv6, &url.host, &port, &url.path,
                      &url.query)) {
    return std::nullopt;
  }
  if (!port.empty()) url.port = std::stoi(port);
  if (url.port == 0 || url.port > UINT16_MAX) return std::nullopt;
  absl::AsciiStrToLower(&url.scheme);
  url.host = absl::AsciiStrToLower(url.host + ipv6);
  return url;
}

std::string HostAndPort(const std::string& host, int port) {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

// cpp-httplib's own functions for these have another name in each of the versions that we build
// with.
std::string PercentDecoded(const std::string& text) {
  httplib::Params fields;
  httplib::detail::parse_query_text(
      "text=" + absl::StrReplaceAll(text, {{"+", "%2B"}, {"=", "%3D"}, {"&", "%26"}}), fields);
  return fields.empty() ? "" : fields.begin()->second;
}

std::string PercentEncoded(std::string_view text) {
  std::string encoded;
  for (const unsigned char byte : text) {
    encoded += absl::ascii_isalnum(byte) ? std::string(1, static_cast<char>(byte))
                                         : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

}  // namespace healthpill::access
