#include "service/http/server.h"

#include <fmt/format.h>
#include <httplib.h>

#include <nlohmann/json.hpp>

namespace healthpill::http {
namespace {

constexpr size_t kLargestBody = 16 << 20;  // A form may name every node of a large graph.

constexpr const char* kContentPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'";

void Fail(httplib::Response& response, int status, std::string_view message) {
  response.status = status;
  response.set_content(Dump({{"error", message}}), "application/json");
}

// The library's own reading of forms stops at 8 KiB.
bool ReadBody(const httplib::Request& raw, const httplib::ContentReader& read, Request& request) {
  std::string* text = &request.body;
  size_t size = 0;
  const auto append = [&](const char* data, size_t length) {
    text->append(data, length);
    return (size += length) <= kLargestBody;
  };
  if (raw.is_multipart_form_data()) {
    const auto begin_field = [&](const httplib::MultipartFormData& field) {
      text = &request.fields[field.name];
      return (size += field.name.size() + 1) <= kLargestBody;
    };
    return read(begin_field, append);
  }
  const bool has_body = raw.has_header("Content-Length") || raw.has_header("Transfer-Encoding");
  if (has_body && !read(append)) return false;
  if (raw.get_header_value("Content-Type").starts_with("application/x-www-form-urlencoded")) {
    httplib::Params form;
    httplib::detail::parse_query_text(request.body, form);
    request.fields.insert(form.begin(), form.end());
  }
  return true;
}

class Router {
 public:
  Router(std::string prefix, Routes routes)
      : prefix_(std::move(prefix)), routes_(std::move(routes)) {}

  void Answer(const httplib::Request& raw, httplib::Response& response,
              const httplib::ContentReader* read) const {
    // The library would compress at its highest level, which takes seconds for a megabyte of JSON.
    // Its request is not itself const.
    const_cast<httplib::Request&>(raw).headers.erase("Accept-Encoding");
    Request request{{raw.params.begin(), raw.params.end()}};
    const std::string method = raw.method == "HEAD" ? "GET" : raw.method;
    const auto route = std::ranges::find_if(
        routes_, [&](const Route& each) { return prefix_ + each.path == raw.path; });
    // A browser says where a request comes from, and a page elsewhere cannot make it lie.
    const std::string site = raw.get_header_value("Sec-Fetch-Site");
    if (read != nullptr && !ReadBody(raw, *read, request)) {
      Fail(response, 413, fmt::format("the body is cut short, or has over {} bytes", kLargestBody));
    } else if (raw.path == prefix_ && !prefix_.empty()) {
      // The page's URLs are relative, and so is this one, for a proxy's sake.
      response.set_redirect(
          "." +
          httplib::detail::encode_query_param(prefix_.substr(prefix_.rfind('/') + 1))
              .insert(0, "/") +
          "/");
    } else if (route == routes_.end()) {
      Fail(response, 404, fmt::format("there is nothing at {:?}", raw.path));
    } else if (route->method != method) {
      response.set_header("Allow", route->method);
      Fail(response, 405, fmt::format("{} takes {}", route->path, route->method));
    } else if (method != "GET" && !site.empty() && site != "same-origin") {
      Fail(response, 403, "another site may not post here");
    } else {
      Respond(route->answer(request), response);
    }
  }

 private:
  static void Respond(absl::StatusOr<Response> answer, httplib::Response& response) {
    if (answer.ok()) {
      response.body = std::move(answer->body);
      response.set_header("Content-Type", answer->content_type);
      return;
    }
    const absl::Status& status = answer.status();
    const int code = absl::IsInvalidArgument(status) ? 400 : absl::IsNotFound(status) ? 404 : 500;
    Fail(response, code, std::string(status.message()));
  }

  const std::string prefix_;
  const Routes routes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& host, int port,
                                                      const std::string& path_prefix,
                                                      Routes routes) {
  auto server = std::make_unique<httplib::Server>();
  // The library's default is SO_REUSEPORT, with which two servers would share the port.
  server->set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  server->set_keep_alive_timeout(1);  // An idle connection delays a stop by this long.
  server->set_tcp_nodelay(true);
  server->set_default_headers({{"X-Content-Type-Options", "nosniff"},
                               {"Cache-Control", "no-store"},
                               {"Content-Security-Policy", kContentPolicy}});

  routes.push_back(
      {"GET", "/healthz", [](const Request&) { return Response{"text/plain", "ok\n"}; }});
  const auto router = std::make_shared<const Router>(path_prefix, std::move(routes));
  const auto with_body = [router](const httplib::Request& request, httplib::Response& response,
                                  const httplib::ContentReader& read) {
    router->Answer(request, response, &read);
  };
  server->Get(".*", [router](const httplib::Request& request, httplib::Response& response) {
    router->Answer(request, response, nullptr);
  });
  server->Post(".*", with_body).Put(".*", with_body).Patch(".*", with_body).Delete(".*", with_body);

  const int bound = port == 0                          ? server->bind_to_any_port(host)
                    : server->bind_to_port(host, port) ? port
                                                       : -1;
  if (bound < 0) {
    return absl::UnavailableError(fmt::format("cannot listen on port {} of {}", port, host));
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
