// Takes a request from the HTTP library past the guard to its route, and the answer back.
#pragma once

#include <string>
#include <utility>

#include "service/http/server.h"

namespace httplib {
class ContentReader;
struct Request;
struct Response;
}  // namespace httplib

namespace healthpill::http {

// Thread-safe.
class Router {
 public:
  // `port` is the one that was bound.
  Router(Options options, int port, Routes routes);

  // `read` is null for a method that has no body.
  void Answer(const httplib::Request& raw, httplib::Response& response,
              const httplib::ContentReader* read) const;

 private:
  absl::Status Admit(const httplib::Request& raw, httplib::Response& response) const;

  const Options options_;
  const std::string cookie_name_;  // A browser keeps one set of cookies for all of a host's ports.
  const Routes routes_;
};

}  // namespace healthpill::http
