// Watches the store as it grows, and reports each failure and each confirmed warning, once.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>

#include "absl/status/statusor.h"
#include "service/diagnosis/diagnosis.h"
#include "service/diagnosis/trace/detector.h"
#include "service/store/store.h"

namespace healthpill::server {

// The monitor reads on a thread of its own, so ingest never waits for it. It follows only the ranks
// that this server writes, and looks for a failure only once one of them has had a non-finite
// value.
class Monitor {
 public:
  using Report = std::function<void(const diagnosis::Diagnosis&)>;

  // `report` is called on the monitor's thread, with each failure. Warnings go to the log.
  Monitor(store::Location location, Report report);
  ~Monitor() { Stop(); }

  // Thread-safe. These say what has been written, and that readers can now see more of it.
  void Notice(std::span<const Item> items);
  void Wake();

  // Has it take a last look, and waits a moment for that. The destructor waits to the end.
  void Stop();

 private:
  using Clock = std::chrono::steady_clock;

  struct News {
    std::set<int64_t> ranks;
    bool has_bad = false;
    bool has_divergence = false;
    std::optional<std::pair<int64_t, Finding>> finding;  // The last confirmed one, with its rank.
  };

  struct Rank {
    diagnosis::Detector detector;
    int64_t last_write_us = 0;
  };

  struct Run {
    News news;  // All so far.
    Clock::time_point last_news;
    std::map<int64_t, Rank> followed;            // By attempt id.
    std::set<int64_t> reported;                  // Attempt ids.
    std::optional<Clock::time_point> failed_at;  // While the report waits for other ranks.
    std::set<std::tuple<std::string, int64_t, std::string>> warned;  // Kind, rank and subject.
    bool is_diverged = false;  // At the last look for warnings.
    Clock::time_point warnings_due = Clock::time_point::max();
    Clock::time_point rested_at;  // Before this, no look for warnings is due.
  };

  void Work();
  absl::Status Look(const std::map<std::string, News>& news, bool last);
  absl::Status LookAtRun(const std::string& name, Run& run, bool last);
  absl::Status LogWarnings(const std::string& name, Run& run);
  absl::StatusOr<std::vector<store::StoredAttempt>> AttemptsOf(const std::string& run);

  // Used only by the monitor's thread.
  const store::Location location_;
  const Report report_;
  std::unique_ptr<store::Reader> reader_;  // Opened when first needed.
  std::map<std::string, Run> runs_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::map<std::string, News> news_;  // Guarded by mutex_. By run.
  bool woken_ = false;                // Guarded by mutex_.
  bool stopping_ = false;             // Guarded by mutex_.

  std::future<void> work_;
};

}  // namespace healthpill::server
