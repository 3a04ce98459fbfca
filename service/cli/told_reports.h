// The way by which trainers on this machine give `watch` their own reports, whatever the logdir
// does.
#pragma once

#include <filesystem>
#include <string>

namespace healthpill::cli {

// A private folder among the temporary files, for as long as this lives. A trainer leaves a report
// there, in a file whose extension is its verdict.
class ToldReports {
 public:
  ToldReports();
  ToldReports(const ToldReports&) = delete;
  ToldReports& operator=(const ToldReports&) = delete;
  ~ToldReports() { Remove(); }

  // Empty if it could not be made.
  const std::filesystem::path& folder() const { return folder_; }

  // The first report with this verdict, or nothing.
  std::string Read(const std::string& verdict) const;

  void Remove() const;

 private:
  std::filesystem::path folder_;
};

}  // namespace healthpill::cli
