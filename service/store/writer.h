// The store's one writer: a bounded queue, and a thread that commits it in groups.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/inserter.h"
#include "service/store/record.h"

namespace healthpill::store {

struct WriterOptions {
  // How long an entry that nobody waits for may stay uncommitted, and so unseen by readers.
  std::chrono::milliseconds commit_delay{100};
  // How long a store that cannot write may hold up training. After that, entries are discarded
  // and counted, and the count is stored as a Reject once writing works again.
  std::chrono::milliseconds patience{5000};
  // Called on the writer's thread with what it has stored, before anyone who waits for that is
  // told.
  std::function<void(std::span<const Item>)> after_commit = [](std::span<const Item>) {};
};

// Thread-safe.
class Writer {
 public:
  static absl::StatusOr<std::unique_ptr<Writer>> Open(const std::filesystem::path& logdir,
                                                      WriterOptions options = {});

  // Commits what is queued.
  ~Writer();

  // The number of a new attempt, and that of the newest so far.
  int64_t BeginAttempt(const std::string& run, int64_t rank);
  int64_t NewestAttempt(const std::string& run, int64_t rank);

  // Waits while the queue is full.
  void Write(std::shared_ptr<const Attempt> attempt, Entry entry);

  // Commits at once all that was written so far, and then calls `done`, on any thread. `done` must
  // not wait for the writer.
  void Commit(std::function<void()> done);

  // How often entries have been discarded. If it is the same before a Write and after the Commit
  // that follows, the entry is in the store.
  int64_t losses() const { return losses_; }

 private:
  Writer(Inserter inserter, AttemptCounts attempts, WriterOptions options);

  void Run();
  void Store(std::vector<Item>& items);

  const WriterOptions options_;
  std::atomic<int64_t> losses_ = 0;

  // Of the writing thread alone.
  Inserter inserter_;
  std::optional<std::chrono::steady_clock::time_point> failing_since_;
  std::map<std::shared_ptr<const Attempt>, int64_t> discarded_;
  absl::Status failure_;

  std::mutex mutex_;
  std::condition_variable has_room_;
  std::condition_variable has_work_;
  AttemptCounts attempts_;                      // Guarded by mutex_.
  std::vector<Item> queue_;                     // Guarded by mutex_.
  std::vector<std::function<void()>> waiters_;  // Guarded by mutex_.
  bool storing_ = false;                        // Guarded by mutex_.
  bool stopping_ = false;                       // Guarded by mutex_.

  std::thread thread_;
};

}  // namespace healthpill::store
