// Serves tensorflow.EventListener on one port for each rank, with gRPC's reflection.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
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

// Makes the other services of a port, since no two ports can share one.
using MakeGuests = std::function<std::vector<std::shared_ptr<grpc::Service>>()>;

class Server {
 public:
  // Each address is "host:port", and the port may be 0 for any.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Backend backend,
                                                       const MakeGuests& make_guests,
                                                       const std::vector<std::string>& addresses);

  // Resumes paused trainers, cancels the open streams, and waits until what they had sent is
  // stored.
  ~Server();

  int port(int offset) const;

 private:
  class Call;
  struct Port;

  Server();

  // gRPC does not tell a call which port it came to, so each has a grpc::Server of its own.
  std::vector<std::unique_ptr<Port>> ports_;
};

}  // namespace healthpill::tfdbg
