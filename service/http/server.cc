#include "service/http/server.h"

#include <fmt/format.h>
#include <httplib.h>

#include <future>
#include <list>

#include "kernels/status_macros.h"
#include "service/access/sockets.h"
#include "service/http/header_limit.h"
#include "service/http/router.h"
#include "service/model/limits.h"

namespace healthpill::http {
namespace {

constexpr const char* kContentPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'";

// Newer versions of the library let a queue refuse a connection.
using Enqueued = decltype(std::declval<httplib::TaskQueue>().enqueue({}));

// With the library's pool, eight idle connections would keep everyone else waiting.
class ThreadForEach final : public httplib::TaskQueue {
 public:
  ThreadForEach(int port, HeaderLimit& header_limit) : port_(port), header_limit_(header_limit) {}

  Enqueued enqueue(std::function<void()> connection) override {
    while (IsFull()) {
      access::ShutDownUnanswered(port_, kPatienceWhenFull);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    running_.push_back(
        std::async(std::launch::async, &HeaderLimit::Run, &header_limit_, std::move(connection)));
    return static_cast<Enqueued>(true);  // NOLINT(readability-avoid-return-with-void-value)
  }

  void shutdown() override { running_.clear(); }

 private:
  static constexpr auto kPatienceWhenFull = std::chrono::seconds(1);

  bool IsFull() {
    running_.remove_if([](const std::future<void>& each) {
      return each.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    return running_.size() >= kMaxHttpConnections;
  }

  const int port_;
  HeaderLimit& header_limit_;
  std::list<std::future<void>> running_;
};

bool KeyFitsCertificate(const access::Tls& tls) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_method()),
                                                                  SSL_CTX_free);
  return SSL_CTX_use_certificate_chain_file(context.get(), tls.certificate.c_str()) == 1 &&
         SSL_CTX_use_PrivateKey_file(context.get(), tls.key.c_str(), SSL_FILETYPE_PEM) == 1 &&
         SSL_CTX_check_private_key(context.get()) == 1;
}

absl::StatusOr<std::unique_ptr<httplib::Server>> MakeServer(const access::Tls& tls) {
  if (!tls.is_set()) return std::make_unique<httplib::Server>();
  auto server = std::make_unique<httplib::SSLServer>(tls.certificate.c_str(), tls.key.c_str());
  if (server->is_valid() && KeyFitsCertificate(tls)) return server;
  return absl::InvalidArgumentError(
      fmt::format("--tls_cert {:?} and --tls_key {:?} are not a certificate and its key, in PEM",
                  tls.certificate.string(), tls.key.string()));
}

}  // namespace

absl::Status CheckTls(const access::Tls& tls) { return MakeServer(tls).status(); }

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Options& options, Routes routes) {
  HP_ASSIGN_OR_RETURN(std::unique_ptr<httplib::Server> server, MakeServer(options.tls));
  const auto listener = std::make_shared<int>();
  // The library's default is SO_REUSEPORT, with which two servers would share the port.
  server->set_socket_options([listener](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    *listener = socket;
  });
  // Or else the unread end of a refused body would be taken for a request, with headers of its own.
  server->set_keep_alive_max_count(1);
  server->set_tcp_nodelay(true);
  server->set_default_headers({{"X-Content-Type-Options", "nosniff"},
                               {"Cache-Control", "no-store"},
                               {"Referrer-Policy", "same-origin"},
                               {"Content-Security-Policy", kContentPolicy}});

  const int bound = options.port == 0 ? server->bind_to_any_port(options.host)
                    : server->bind_to_port(options.host, options.port) ? options.port
                                                                       : -1;
  if (bound < 0) {
    return absl::UnavailableError(
        fmt::format("cannot listen on port {} of {}", options.port, options.host));
  }
  listen(*listener, SOMAXCONN);  // The library lets only five connections wait.
  const auto header_limit = std::make_shared<HeaderLimit>(*listener, bound);
  server->new_task_queue = [=] { return new ThreadForEach(bound, *header_limit); };

  const auto router = std::make_shared<const Router>(options, bound, std::move(routes));
  const auto with_body = [router](const httplib::Request& request, httplib::Response& response,
                                  const httplib::ContentReader& read) {
    router->Answer(request, response, &read);
  };
  server->Post(".*", with_body).Put(".*", with_body).Patch(".*", with_body).Delete(".*", with_body);
  // Before the library reads a body for any other method, which it would do without limit.
  server->set_pre_routing_handler(
      [router, header_limit](const httplib::Request& request, httplib::Response& response) {
        header_limit->NoteHeadersRead({request.remote_addr, request.remote_port});
        for (const char* method : {"POST", "PUT", "PATCH", "DELETE"}) {
          if (request.method == method) return httplib::Server::HandlerResponse::Unhandled;
        }
        router->Answer(request, response, nullptr);
        return httplib::Server::HandlerResponse::Handled;
      });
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
