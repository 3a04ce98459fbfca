// A client of a server that may speak TLS.
#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"

namespace httplib {
class ClientImpl;
enum class Error;
}  // namespace httplib

namespace healthpill::access {

// With `tls`, it trusts the authorities in the file that HEALTHPILL_CA_FILE names, or else the
// system's.
std::unique_ptr<httplib::ClientImpl> MakeHttpClient(const std::string& host, int port, bool tls);

// Fails with kPermissionDenied if `error` is about the certificate. `server` is for the message.
absl::Status CheckTrusted(httplib::Error error, const std::string& server);

}  // namespace healthpill::access
