#include "service/access/http_client.h"

#include <fmt/format.h>
#include <httplib.h>

#include <cstdlib>

namespace healthpill::access {
namespace {

constexpr const char* kCaFileVariable = "HEALTHPILL_CA_FILE";

}  // namespace

std::unique_ptr<httplib::ClientImpl> MakeHttpClient(const std::string& host, int port, bool tls) {
  if (!tls) return std::make_unique<httplib::ClientImpl>(host, port);
  auto client = std::make_unique<httplib::SSLClient>(host, port);
  if (const char* file = secure_getenv(kCaFileVariable)) client->set_ca_cert_path(file);
  return client;
}

absl::Status CheckTrusted(httplib::Error error, const std::string& server) {
  if (error != httplib::Error::SSLServerVerification && error != httplib::Error::SSLLoadingCerts) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      fmt::format("the certificate of {} is not trusted; set {} to the file of its authority",
                  server, kCaFileVariable));
}

}  // namespace healthpill::access
