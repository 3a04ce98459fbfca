#include "service/ingest/files/index_folder.h"

#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "service/store/fingerprint.h"

namespace healthpill::files {
namespace {

namespace fs = std::filesystem;

fs::path Canonical(const fs::path& logdir) {
  std::error_code error;
  return fs::weakly_canonical(fs::absolute(logdir, error), error) / "";
}

bool IsOurs(const fs::path& folder) {
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid();
}

std::string TextOf(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return std::move(text).str();
}

// An index serves one build, as it holds the rules' memory; and one boot, as it is never synced.
std::string Stamp() {
  std::error_code error;
  return fmt::format("{} {}",
                     fs::last_write_time("/proc/self/exe", error).time_since_epoch().count(),
                     TextOf("/proc/sys/kernel/random/boot_id"));
}

void RemoveIndexesOfRemovedFolders() {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(IndexRoot(), error)) {
    const std::string logdir = TextOf(entry.path() / "logdir");
    if (!logdir.empty() && !fs::exists(logdir, error) && !error) fs::remove_all(entry, error);
  }
}

}  // namespace

fs::path IndexRoot() {
  const char* temporary = secure_getenv("TMPDIR");
  return fs::path(temporary != nullptr && *temporary != '\0' ? temporary : "/tmp") /
         fmt::format("healthpill-{}", geteuid());
}

fs::path IndexOf(const fs::path& logdir) {
  mkdir(IndexRoot().c_str(), S_IRWXU);
  if (!IsOurs(IndexRoot())) return {};
  // Two installations that shared an index would each keep removing the other's.
  std::error_code error;
  static const fs::path kProgram = fs::read_symlink("/proc/self/exe", error);
  const auto name = store::Fingerprint(Canonical(logdir).string(), kProgram.string());
  return IndexRoot() / fmt::format("{:016x}", name) / "index";
}

absl::StatusOr<store::LogdirLock> LockIndex(const fs::path& logdir) {
  const fs::path index = IndexOf(logdir);
  const fs::path home = index.parent_path();
  std::error_code error;
  const bool is_new = !index.empty() && fs::create_directory(home, error);
  store::LogdirLock lock(index.empty() ? nullptr : std::fopen((home / "lock").c_str(), "ae"),
                         &std::fclose);
  if (!lock) return absl::PermissionDeniedError("the folder cannot be written, or is not yours");
  flock(fileno(lock.get()), LOCK_EX);
  if (is_new) RemoveIndexesOfRemovedFolders();
  if (TextOf(index / "stamp") != Stamp()) {
    fs::remove_all(index, error);
    fs::create_directory(index, error);
    std::ofstream(home / "logdir") << Canonical(logdir).string();
    std::ofstream(index / "stamp") << Stamp();
  }
  return lock;
}

void RemoveIndex(const fs::path& logdir) {
  std::error_code error;
  fs::remove_all(IndexOf(logdir).parent_path(), error);
}

}  // namespace healthpill::files
