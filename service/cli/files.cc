#include "service/cli/files.h"

#include <fmt/format.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

namespace healthpill::cli {
namespace {

absl::Status Failure(std::string_view action, const std::filesystem::path& path) {
  return absl::UnavailableError(fmt::format("cannot {} {:?}: {}", action, path.string(),
                                            std::generic_category().message(errno)));
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::ostringstream bytes;
  file.peek();  // A folder opens, and fails only here.
  if (file.bad() || !file.is_open()) return Failure("read", path);
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

absl::Status WriteFile(const std::filesystem::path& path, const std::string& bytes) {
  std::ofstream file(path, std::ios::binary);
  return (file << bytes).flush() ? absl::OkStatus() : Failure("write", path);
}

}  // namespace healthpill::cli
