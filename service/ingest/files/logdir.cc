#include "service/ingest/files/logdir.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <set>
#include <utility>

#include "service/ingest/files/reader.h"

namespace healthpill::files {
namespace {

// Thread-safe.
class Logdir {
 public:
  Logdir(std::filesystem::path path, LogdirOptions options)
      : path_(std::move(path)), options_(std::move(options)) {}

  // Null if there are no files.
  std::unique_ptr<store::Reader> OpenReader() {
    const std::scoped_lock lock(mutex_);
    if (const Clock::time_point start = Clock::now(); start >= next_scan_) {
      Rescan();
      const Clock::time_point end = Clock::now();
      next_scan_ = end + std::max<Clock::duration>(kShortestRest, kRestPerScan * (end - start));
    }
    return sources_->empty() ? nullptr : MakeReader(sources_, options_.progress);
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kShortestRest{200};
  static constexpr int kRestPerScan = 4;

  void Rescan() {
    Folder folder = Scan(path_, options_.name_part);
    for (const std::string& fault : folder.faults) {
      if (faults_.insert(fault).second) options_.on_fault(fault);
    }
    std::map<int64_t, std::shared_ptr<Cataloger>> catalogers;    // By the attempt's id.
    std::map<std::string, std::shared_ptr<TensorTable>> tables;  // By run.
    for (const CatalogedFile& known : *sources_) {
      catalogers[known.file.attempt.id] = known.cataloger;
      tables[known.file.attempt.run] = known.tensors;
    }
    const auto sources = std::make_shared<CatalogedFiles>();
    for (RankFile& file : folder.files) {
      std::shared_ptr<TensorTable>& tensors = tables[file.attempt.run];
      if (!tensors) tensors = std::make_shared<TensorTable>();
      std::shared_ptr<Cataloger>& cataloger = catalogers[file.attempt.id];
      if (!cataloger) cataloger = std::make_shared<Cataloger>(tensors);
      sources->push_back({std::move(file), cataloger, tensors});
    }
    sources_ = sources;
  }

  const std::filesystem::path path_;
  const LogdirOptions options_;
  std::mutex mutex_;  // Guards the rest.
  std::shared_ptr<const CatalogedFiles> sources_ = std::make_shared<CatalogedFiles>();
  std::set<std::string> faults_;
  Clock::time_point next_scan_;
};

}  // namespace

store::Location WithFiles(store::Location location, LogdirOptions options) {
  if (location.url || location.open_files) return location;
  const auto logdir = std::make_shared<Logdir>(location.logdir, std::move(options));
  location.open_files = std::bind_front(&Logdir::OpenReader, logdir);
  return location;
}

}  // namespace healthpill::files
