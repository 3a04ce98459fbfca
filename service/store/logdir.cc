#include "service/store/logdir.h"

#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/vfs.h>

#include <cerrno>
#include <cstdint>
#include <map>
#include <system_error>

namespace healthpill::store {
namespace {

void WarnOfNetwork(const std::filesystem::path& logdir) {
  // By statfs's f_type.
  const std::map<uint32_t, const char*> names = {
      {0x6969, "NFS"},        {0x0BD00BD0, "Lustre"}, {0x47504653, "GPFS"}, {0x19830326, "BeeGFS"},
      {0x00C36400, "CephFS"}, {0xFF534D42, "CIFS"},   {0xFE534D42, "SMB"}};
  struct statfs file_system{};
  if (statfs(logdir.c_str(), &file_system) != 0) return;
  const auto found = names.find(static_cast<uint32_t>(file_system.f_type));
  if (found == names.end()) return;
  spdlog::warn(
      "{:?} is on {}, where SQLite is slow and can be corrupted by a second machine; give --logdir "
      "a local disk",
      logdir.string(), found->second);
}

}  // namespace

absl::StatusOr<LogdirLock> LockLogdir(const std::filesystem::path& logdir) {
  std::error_code error;
  std::filesystem::create_directories(logdir, error);
  LogdirLock lock(std::fopen((logdir / "healthpill.lock").c_str(), "ae"), &std::fclose);
  if (!lock) {
    const std::string cause = error ? error.message() : std::generic_category().message(errno);
    return absl::PermissionDeniedError(fmt::format(
        "cannot write to {:?}: {}; pick another folder with --logdir", logdir.string(), cause));
  }
  if (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::AlreadyExistsError(fmt::format(
        "another healthpill is writing to {:?}; stop it, or pick another folder with --logdir",
        logdir.string()));
  }
  WarnOfNetwork(logdir);
  return lock;
}

}  // namespace healthpill::store
