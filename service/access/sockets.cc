#include "service/access/sockets.h"

#include <fcntl.h>
#include <linux/tcp.h>  // The C library's tcp_info lacks the counts of bytes.
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"

namespace healthpill::access {
namespace {

constexpr uint8_t kListening = 10;  // As a tcpi_state.

// The port is at the same place in both families of address.
bool IsAtPort(int socket, int port) {
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  return getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
         (address.sin6_family == AF_INET || address.sin6_family == AF_INET6) &&
         ntohs(address.sin6_port) == port;
}

Peer PeerOf(int socket) {
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  std::array<char, NI_MAXHOST> host{};
  if (getpeername(socket, any, &size) == 0)
    getnameinfo(any, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return {host.data(), ntohs(address.sin6_port)};
}

void ForEachSocketAt(int port, absl::FunctionRef<void(int, const tcp_info&)> visit) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    int descriptor = 0;
    // No other file may be copied: closing any copy of SQLite's would release its locks.
    if (!absl::SimpleAtoi(entry.path().filename().string(), &descriptor) ||
        !IsAtPort(descriptor, port))
      continue;
    // Its owner may close it meanwhile, and another file get its number.
    const int socket = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    tcp_info info{};
    socklen_t size = sizeof info;
    if (IsAtPort(socket, port) && getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0)
      visit(socket, info);
    close(socket);
  }
}

}  // namespace

void ProbeIdleConnections(int port) {
  struct Option {
    int level;
    int name;
    int value;
  };
  constexpr std::array<Option, 4> kOptions = {{{SOL_SOCKET, SO_KEEPALIVE, 1},
                                               {IPPROTO_TCP, TCP_KEEPIDLE, 60},
                                               {IPPROTO_TCP, TCP_KEEPINTVL, 10},
                                               {IPPROTO_TCP, TCP_KEEPCNT, 5}}};
  // A connection inherits these from the socket that listens.
  ForEachSocketAt(port, [&](int socket, const tcp_info& /*info*/) {
    for (const auto& [level, name, value] : kOptions)
      setsockopt(socket, level, name, &value, sizeof value);
  });
}

void ShutDownUnanswered(int port, std::chrono::milliseconds age) {
  ForEachSocketAt(port, [&](int socket, const tcp_info& info) {
    if (info.tcpi_state != kListening && info.tcpi_last_data_sent >= age.count())
      shutdown(socket, SHUT_RDWR);
  });
}

void ShutDownOverfed(int port, uint64_t bytes, const std::set<Peer>& exempt) {
  ForEachSocketAt(port, [&](int socket, const tcp_info& info) {
    if (info.tcpi_bytes_received > bytes && !exempt.contains(PeerOf(socket)))
      shutdown(socket, SHUT_RDWR);
  });
}

}  // namespace healthpill::access
