#include "service/http/server.h"

#include <httplib.h>
#include <re2/re2.h>

#include "absl/strings/str_cat.h"

namespace healthpill::http {

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& host, int port,
                                                      const std::string& path_prefix) {
  auto server = std::make_unique<httplib::Server>();
  // The library's default is SO_REUSEPORT, with which two servers would share the port.
  server->set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  server->set_keep_alive_timeout(1);  // An idle connection delays a stop by this long.
  server->Get(RE2::QuoteMeta(path_prefix) + "/healthz",
              [](const httplib::Request&, httplib::Response& response) {
                response.set_content("ok\n", "text/plain");
              });

  const int bound = port == 0                          ? server->bind_to_any_port(host)
                    : server->bind_to_port(host, port) ? port
                                                       : -1;
  if (bound < 0) {
    return absl::UnavailableError(absl::StrCat("cannot listen on port ", port, " of ", host));
  }
  return std::unique_ptr<Server>(new Server(std::move(server), bound));
}

Server::Server(std::unique_ptr<httplib::Server> server, int port)
    : server_(std::move(server)), port_(port), thread_([this] { server_->listen_after_bind(); }) {
  while (!server_->is_running()) std::this_thread::yield();  // Until then, stop() would do nothing.
}

Server::~Server() {
  server_->stop();
  thread_.join();
}

}  // namespace healthpill::http
