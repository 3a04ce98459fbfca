// The addresses that the server listens on.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace healthpill::cli {

// A bare name or IP address, from one that may have a scheme, brackets or spaces around it.
absl::StatusOr<std::string> CleanHost(std::string host);

// The address that stands for all of this machine's.
std::string WildcardHost();

// Where others reach a server that listens on `host`.
std::string ReachableHost(const std::string& host);

std::string HostAndPort(const std::string& host, int port);

// Finds out why listening would fail, which gRPC does not tell. `flag` is the one that sets the
// port.
absl::Status CheckCanListen(const std::string& host, int port, const std::string& flag);

}  // namespace healthpill::cli
