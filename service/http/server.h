// The server's HTTP port.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "service/http/route.h"

namespace httplib {
class Server;
}

namespace healthpill::http {

// Answers its routes and GET /healthz, under a prefix.
class Server {
 public:
  // `port` may be 0 for any. `path_prefix` is empty, or begins with a slash and does not end in
  // one.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& host, int port,
                                                       const std::string& path_prefix,
                                                       Routes routes);
  ~Server();

  int port() const { return port_; }

 private:
  Server(std::unique_ptr<httplib::Server> server, int port);

  std::unique_ptr<httplib::Server> server_;
  int port_;
  std::thread thread_;
};

}  // namespace healthpill::http
