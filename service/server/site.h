// The HTTP port as `serve` and `view` both set it up.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/http/server.h"
#include "service/server/address.h"
#include "service/store/store.h"
#include "service/web/page.h"

namespace healthpill::server {

inline constexpr const char* kTokenVariable = "HEALTHPILL_TOKEN";

struct SiteOptions {
  store::Location store;
  std::string host = "127.0.0.1";
  bool bind_all = false;
  int port = kHttpPort;  // 0 for any.
  std::string path_prefix;
  std::vector<std::string> allowed_hosts;
  std::filesystem::path token_file;
  access::Tls tls;
};

// The one in `file`, or else the one in kTokenVariable, or else none.
absl::StatusOr<access::Token> GivenToken(const std::filesystem::path& file);

class Site {
 public:
  // Finds what is wrong with the options, before anything is created.
  static absl::StatusOr<Site> Plan(const SiteOptions& options);

  // Beyond loopback, it makes up a token unless one was given. That is kept in `keep_token_in`, if
  // there is such a folder, so that trainers are still let in after a restart.
  absl::Status ChooseToken(const std::optional<std::filesystem::path>& keep_token_in);

  // Serves `routes` and those that read the store, and the ranks' files in its logdir.
  absl::Status Start(http::Routes routes, const web::TrainerAddresses& addresses);

  const std::string& host() const { return http_.host; }
  bool is_on_loopback() const { return is_on_loopback_; }
  const access::Token& token() const { return http_.guard.token; }
  bool made_up_token() const { return made_up_token_; }

  // "http://host:port/prefix"
  std::string address() const;

  // What to open in a browser, with the token unless the user gave it.
  std::string link() const;

 private:
  Site() = default;

  store::Location store_;
  http::Options http_;
  bool is_on_loopback_ = false;
  bool made_up_token_ = false;
  std::unique_ptr<http::Server> server_;
};

}  // namespace healthpill::server
