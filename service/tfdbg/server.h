// Serves tensorflow.EventListener on one port for each rank, with gRPC's reflection.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/access/networks.h"
#include "service/tfdbg/stream.h"

namespace grpc {
class Service;
}

namespace healthpill::tfdbg {

inline constexpr const char* kSendEvents = "/tensorflow.EventListener/SendEvents";
inline constexpr const char* kSendTracebacks = "/tensorflow.EventListener/SendTracebacks";
inline constexpr const char* kSendSourceFiles = "/tensorflow.EventListener/SendSourceFiles";

// Sets gRPC up for the process, and keeps it from ever shutting itself down, which it otherwise
// does when its last user goes. After a write that filled a socket, that takes up to ten seconds.
void KeepGrpcRunning();

struct Listeners {
  // For the guests alone, since TensorFlow has no TLS.
  struct Secure {
    std::string address;
    std::string certificate;  // Both in PEM.
    std::string key;
  };

  std::vector<std::string> addresses;  // One for each rank: "host:port", where 0 is any port.
  std::optional<Secure> secure;
  std::vector<access::Network> allow_from;  // Who may speak TensorFlow's protocol; empty for all.
  // Makes the other services of a port, since no two ports can share one.
  std::function<std::vector<std::shared_ptr<grpc::Service>>()> make_guests;
};

class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(Backend backend, const Listeners& listeners);

  // Resumes paused trainers, cancels the open streams, and waits until what they had sent is
  // stored.
  ~Server();

  // The secure one comes last.
  int port(int offset) const;

 private:
  class Call;
  struct Port;

  Server(Backend backend, Listeners listeners);

  absl::Status AddPort(const std::string& address, size_t threads, const Listeners::Secure* secure);
  bool Allows(const std::string& address);

  const Backend backend_;
  const Listeners listeners_;
  std::atomic<int> streams_ = 0;
  std::atomic<int> strangers_ = 0;  // Calls that --allow_from kept out.

  // gRPC does not tell a call which port it came to, so each has a grpc::Server of its own.
  std::vector<std::unique_ptr<Port>> ports_;
};

}  // namespace healthpill::tfdbg
