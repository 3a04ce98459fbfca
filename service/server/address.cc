#include "service/server/address.h"

#include <fmt/format.h>
#include <netdb.h>
#include <re2/re2.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "service/access/networks.h"

namespace healthpill::server {

absl::StatusOr<access::Url> ParseAddress(const std::string& text, int default_port) {
  const bool is_port_alone = RE2::FullMatch(text, R"(\s*\d{1,5}\s*)");
  std::optional<access::Url> url =
      access::ParseUrl(is_port_alone ? ":" + std::string(absl::StripAsciiWhitespace(text)) : text);
  if (!url || !RE2::FullMatch(url->scheme, "|grpc|https?") || !url->user.empty()) {
    return absl::InvalidArgumentError(
        fmt::format("the address {:?} is not HOST:PORT or [IPV6]:PORT", text));
  }
  if (url->host.empty()) url->host = "localhost";
  url->port = url->port.value_or(default_port);
  return *url;
}

absl::StatusOr<std::string> CleanHost(std::string host) {
  absl::AsciiStrToLower(&host);
  RE2::GlobalReplace(&host, R"(^\s*([a-z]+://)?|/?\s*$)", "");
  if (host.empty()) {
    return absl::InvalidArgumentError("--host is empty; for every address, say --bind_all");
  }
  if (std::count(host.begin(), host.end(), ':') == 1 || host.find("]:") != std::string::npos) {
    return absl::InvalidArgumentError(
        fmt::format("--host {:?} has a port; give that with --port or --debugger_port", host));
  }
  std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
  // gRPC would settle for ::1 if 127.0.0.1 were taken, and trainers would reach either server.
  return host == "localhost" ? "127.0.0.1" : host;
}

std::string WildcardHost() { return CheckCanListen("::", 0, "").ok() ? "::" : "0.0.0.0"; }

bool NamesOnlyLoopback(const std::string& host) {
  addrinfo* addresses = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, nullptr, &addresses) != 0) return false;
  const absl::Cleanup release = [&] { freeaddrinfo(addresses); };
  for (const addrinfo* each = addresses; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(each->ai_addr, each->ai_addrlen, text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
    if (!access::IsLoopback(text.data())) return false;
  }
  return true;
}

std::string ReachableHost(const std::string& host) {
  if (host != "::" && host != "0.0.0.0") return host;
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

absl::Status CheckCanListen(const std::string& host, int port, const std::string& flag) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* address = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &address);
      error != 0) {
    return absl::InvalidArgumentError(
        fmt::format("--host {:?} is unknown: {}", host, gai_strerror(error)));
  }
  const int probe = socket(address->ai_family, SOCK_STREAM, 0);
  const absl::Cleanup release = [&] {
    close(probe);
    freeaddrinfo(address);
  };
  const int yes = 1;
  if (probe >= 0 && setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0 &&
      bind(probe, address->ai_addr, address->ai_addrlen) == 0) {
    return absl::OkStatus();
  }
  if (errno == EADDRINUSE) {
    return absl::UnavailableError(
        fmt::format("port {} is in use; pick another with {}", port, flag));
  }
  if (errno == EADDRNOTAVAIL) {
    return absl::InvalidArgumentError(
        fmt::format("--host {:?} is not an address of this machine", host));
  }
  return absl::UnavailableError(fmt::format("cannot listen on {}: {}",
                                            access::HostAndPort(host, port),
                                            std::generic_category().message(errno)));
}

}  // namespace healthpill::server
