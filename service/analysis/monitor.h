// Watches the store as it grows, and reports each run that goes wrong, once.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "service/analysis/detector.h"
#include "service/analysis/diagnosis.h"

namespace healthpill::analysis {

// It reads on a thread of its own, so ingest never waits for it.
class Monitor {
 public:
  using Report = std::function<void(const Diagnosis&)>;

  // `report` is called on the monitor's thread.
  Monitor(store::Reader reader, Report report);

  // Takes a last look first.
  ~Monitor();

  // Says that there is something new in the store. Thread-safe.
  void Wake();

 private:
  using Clock = std::chrono::steady_clock;

  struct Watched {
    Detector detector;
    int64_t last_write_us = 0;
    bool reported = false;
  };

  void Run();
  absl::Status Look(bool last);
  absl::Status LookAtRun(const std::vector<store::StoredAttempt>& attempts, bool last);

  // Of the monitor's thread alone.
  store::Reader reader_;
  const Report report_;
  const int64_t started_us_;
  std::map<std::pair<std::string, int64_t>, std::unique_ptr<Watched>> watched_;  // By run and rank.
  std::map<std::string, Clock::time_point>
      failed_at_;  // The runs whose report waits for other ranks.

  std::mutex mutex_;
  std::condition_variable wake_;
  bool woken_ = false;     // Guarded by mutex_.
  bool stopping_ = false;  // Guarded by mutex_.

  std::thread thread_;
};

}  // namespace healthpill::analysis
