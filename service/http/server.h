// The server's HTTP port.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "service/access/tls.h"
#include "service/http/guard.h"
#include "service/http/route.h"

namespace httplib {
class Server;
}

namespace healthpill::http {

struct Options {
  std::string host;
  int port = 0;             // 0 for any.
  std::string path_prefix;  // Empty, or with a slash at its start and none at its end.
  Guard guard;
  access::Tls tls;
};

// Whether a server could use it.
absl::Status CheckTls(const access::Tls& tls);

// Answers its routes and GET /healthz, under a prefix.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options, Routes routes);

  // Waits for the requests under way, which a client can drag out.
  ~Server();

  int port() const { return port_; }

 private:
  Server(std::unique_ptr<httplib::Server> server, int port);

  std::unique_ptr<httplib::Server> server_;
  int port_;
  std::thread thread_;
};

}  // namespace healthpill::http
