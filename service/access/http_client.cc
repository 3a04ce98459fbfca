#include "service/access/http_client.h"

#include <fmt/format.h>
#include <httplib.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

namespace healthpill::access {
namespace {

constexpr const char* kCaFileVariable = "HEALTHPILL_CA_FILE";
constexpr std::array kSystemCaFiles = {"/etc/pki/tls/certs/ca-bundle.crt",
                                       "/etc/ssl/certs/ca-certificates.crt"};

}  // namespace

std::unique_ptr<httplib::ClientImpl> MakeHttpClient(const std::string& host, int port, bool tls) {
  if (!tls) return std::make_unique<httplib::ClientImpl>(host, port);
  auto client = std::make_unique<httplib::SSLClient>(host, port);
  // A wheel's OpenSSL would look for the authorities where it was built.
  for (const char* bundle : kSystemCaFiles) {
    if (::access(bundle, R_OK) == 0 && secure_getenv("SSL_CERT_FILE") == nullptr)
      client->set_ca_cert_path(bundle);
  }
  const char* file = secure_getenv(kCaFileVariable);
  if (file != nullptr && *file != '\0') client->set_ca_cert_path(file);
  return client;
}

absl::Status CheckTrusted(httplib::Error error, const std::string& server) {
  // Only newer versions of the library have an error of its own for a wrong host name.
  const bool is_untrusted = error == httplib::Error::SSLServerVerification ||
                            error == httplib::Error::SSLLoadingCerts ||
                            httplib::to_string(error).ends_with("hostname verification failed");
  if (!is_untrusted) return absl::OkStatus();
  return absl::PermissionDeniedError(
      fmt::format("the certificate of {} is not trusted; set {} to the file of its authority",
                  server, kCaFileVariable));
}

}  // namespace healthpill::access
