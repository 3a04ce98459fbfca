#include "service/store/clickhouse/address.h"

#include <fmt/format.h>
#include <httplib.h>
#include <re2/re2.h>

#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "kernels/status_macros.h"

namespace healthpill::store::clickhouse {
namespace {

constexpr int kPlainPort = 8123;
constexpr int kSecurePort = 8443;
constexpr double kLongestBatchSeconds = 600;

std::string Escaped(const std::string& text) {
  return absl::StrReplaceAll(text, {{"%", "%25"},
                                    {"/", "%2F"},
                                    {"?", "%3F"},
                                    {"&", "%26"},
                                    {"=", "%3D"},
                                    {"+", "%2B"},
                                    {":", "%3A"}});
}

absl::Status ReadOptions(const std::string& query, Address& address) {
  httplib::Params options;
  httplib::detail::parse_query_text(query, options);
  for (const auto& [key, value] : options) {
    const std::string name = absl::AsciiStrToLower(key);
    if (double seconds = 0; name == "cluster") {
      address.cluster = value;
    } else if (name == "batch_seconds" && absl::SimpleAtod(value, &seconds) && seconds >= 0 &&
               seconds <= kLongestBatchSeconds) {
      address.batch_time = std::chrono::duration<double>(seconds);
    } else {
      return absl::InvalidArgumentError(fmt::format(
          "after the ? may come only cluster=NAME and batch_seconds=S, from 0 to {}; a password "
          "goes in CLICKHOUSE_PASSWORD",
          kLongestBatchSeconds));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Address> Address::Parse(const std::string& url) {
  static const LazyRE2 kUrl = {
      R"((?i)\s*(?:(clickhouses?|https?)://)?(?:([^:/]*)@)?(?:\[([^\]]+)\]|([^\s:/?@]+))(?::(\d{1,5}))?)"
      R"((?:/([^/?]*?)/*)?(?:\?(.*?))?\s*)"};
  Address address;
  std::string scheme;
  std::string ipv6;
  std::string port;
  std::string query;
  const bool fits = RE2::FullMatch(url, *kUrl, &scheme, &address.user, &ipv6, &address.host, &port,
                                   &address.database, &query);
  if (!fits && url.find('@') != std::string::npos) {
    return absl::InvalidArgumentError(
        "the URL may name a user but no password, which others could read; put that in "
        "CLICKHOUSE_PASSWORD");
  }
  address.tls = absl::AsciiStrToLower(scheme).ends_with('s');
  address.port = !port.empty() ? std::stoi(port) : address.tls ? kSecurePort : kPlainPort;
  // With neither scheme nor port it is more likely a folder.
  if (!fits || (scheme.empty() && port.empty()) || address.port == 0 || address.port > UINT16_MAX) {
    return absl::InvalidArgumentError(
        "the URL is not like clickhouse://host:8123/database; a folder goes in --logdir");
  }
  address.host = absl::AsciiStrToLower(address.host + ipv6);
  address.user = httplib::detail::decode_url(address.user, /*convert_plus_to_space=*/false);
  address.database = httplib::detail::decode_url(address.database, /*convert_plus_to_space=*/false);
  if (address.database.empty()) address.database = "healthpill";
  HP_RETURN_IF_ERROR(ReadOptions(query, address));
  return address;
}

std::string Address::ToString() const {
  return fmt::format("clickhouse{}://{}{}:{}/{}{}", tls ? "s" : "",
                     user.empty() ? "" : Escaped(user) + "@",
                     host.find(':') == std::string::npos ? host : "[" + host + "]", port,
                     Escaped(database), cluster.empty() ? "" : "?cluster=" + Escaped(cluster));
}

}  // namespace healthpill::store::clickhouse
