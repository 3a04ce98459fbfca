#include "service/store/clickhouse/address.h"

#include <fmt/format.h>
#include <httplib.h>
#include <re2/re2.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "kernels/status_macros.h"
#include "service/access/url.h"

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

absl::StatusOr<Address> Address::Parse(const std::string& text) {
  const std::optional<access::Url> url = access::ParseUrl(text);
  const bool fits = url && !url->host.empty() && url->path.find('/', 1) == std::string::npos &&
                    RE2::FullMatch(url->scheme, "|clickhouses?|https?");
  if (fits ? absl::StrContains(url->user, ':') : absl::StrContains(text, '@')) {
    return absl::InvalidArgumentError(
        "the URL may name a user but no password, which others could read; put that in "
        "CLICKHOUSE_PASSWORD");
  }
  // With neither scheme nor port it is more likely a folder.
  if (!fits || (url->scheme.empty() && !url->port)) {
    return absl::InvalidArgumentError(
        "the URL is not like clickhouse://host:8123/database; a folder goes in --logdir");
  }
  const bool tls = url->scheme.ends_with('s');
  Address address{
      .tls = tls,
      .user = access::PercentDecoded(url->user),
      .host = url->host,
      .port = url->port.value_or(tls ? kSecurePort : kPlainPort),
      .database = url->path.empty() ? "healthpill" : access::PercentDecoded(url->path.substr(1))};
  HP_RETURN_IF_ERROR(ReadOptions(url->query, address));
  return address;
}

std::string Address::ToString() const {
  return fmt::format("clickhouse{}://{}{}/{}{}", tls ? "s" : "",
                     user.empty() ? "" : Escaped(user) + "@", access::HostAndPort(host, port),
                     Escaped(database), cluster.empty() ? "" : "?cluster=" + Escaped(cluster));
}

}  // namespace healthpill::store::clickhouse
