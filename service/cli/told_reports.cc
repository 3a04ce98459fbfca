#include "service/cli/told_reports.h"

#include <cstdlib>
#include <set>

#include "service/server/files.h"

namespace healthpill::cli {

ToldReports::ToldReports() {
  std::error_code error;
  std::string name = std::filesystem::temp_directory_path(error) / "healthpill-XXXXXX";
  if (!error && mkdtemp(name.data()) != nullptr) folder_ = name;
}

std::string ToldReports::Read(const std::string& verdict) const {
  std::set<std::filesystem::path> paths;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, error)) {
    if (entry.path().extension() == "." + verdict) paths.insert(entry);
  }
  return paths.empty() ? "" : server::ReadFile(*paths.begin()).value_or("");
}

void ToldReports::Remove() const {
  std::error_code error;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, error);
}

}  // namespace healthpill::cli
