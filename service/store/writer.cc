#include "service/store/writer.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <future>
#include <utility>

#include "kernels/status_macros.h"

namespace healthpill::store {
namespace {

constexpr size_t kGroupSize = 4096;
constexpr size_t kQueueSize = 4 * kGroupSize;
constexpr size_t kQueueBytes = size_t{64} << 20;

// How often a store that cannot write is tried again while nothing new comes.
constexpr auto kRetryPause = std::chrono::seconds(1);

template <class Kind>
int64_t CountOf(const std::vector<Item>& items) {
  return std::ranges::count_if(
      items, [](const Item& item) { return std::holds_alternative<Kind>(item.entry); });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Writer>> Writer::Open(const Location& location,
                                                     WriterOptions options) {
  HP_ASSIGN_OR_RETURN(LogdirLock lock, LockLogdir(location.logdir));
  HP_ASSIGN_OR_RETURN(std::unique_ptr<Sink> sink, OpenSink(location, options.after_sending));
  HP_ASSIGN_OR_RETURN(const std::unique_ptr<Reader> reader, sink->OpenOwnReader());
  HP_ASSIGN_OR_RETURN(const std::vector<StoredAttempt> stored, reader->Attempts());
  AttemptCounts attempts;
  for (const Attempt& attempt : stored) attempts[{attempt.run, attempt.rank}] = attempt.number + 1;
  return std::unique_ptr<Writer>(
      new Writer(std::move(lock), std::move(sink), std::move(attempts), std::move(options)));
}

Writer::Writer(LogdirLock lock, std::unique_ptr<Sink> sink, AttemptCounts attempts,
               WriterOptions options)
    : lock_(std::move(lock)),
      sink_(std::move(sink)),
      options_(std::move(options)),
      attempts_(std::move(attempts)),
      thread_(&Writer::Run, this) {}

void Writer::Close() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  has_work_.notify_one();
  thread_.join();
  sink_->Close();
  for (const auto& [attempt, gap] : gaps_) {
    spdlog::error("{} records of run {:?}, rank {}, from step {} to step {}, were never stored",
                  gap.records, attempt->run, attempt->rank, gap.first_step, gap.last_step);
  }
}

int64_t Writer::BeginAttempt(const std::string& run, int64_t rank) {
  const std::scoped_lock lock(mutex_);
  return attempts_[{run, rank}]++;
}

int64_t Writer::NewestAttempt(const std::string& run, int64_t rank) {
  const std::scoped_lock lock(mutex_);
  return attempts_[{run, rank}] - 1;
}

void Writer::Write(std::shared_ptr<const Attempt> attempt, Entry entry) {
  const size_t bytes = BytesOf(entry);
  std::unique_lock lock(mutex_);
  has_room_.wait(lock, [&] { return queue_.size() < kQueueSize && queued_bytes_ < kQueueBytes; });
  queue_.push_back({std::move(attempt), std::move(entry)});
  queued_bytes_ += bytes;
  if (queue_.size() == 1 || queue_.size() == kGroupSize) has_work_.notify_one();
}

void Writer::Commit(std::function<void()> done) {
  std::unique_lock lock(mutex_);
  if (queue_.empty() && !storing_) {
    lock.unlock();
    done();
    return;
  }
  waiters_.push_back(std::move(done));
  has_work_.notify_one();
}

void Writer::CommitAndWait() {
  const auto committed = std::make_shared<std::promise<void>>();
  Commit([committed] { committed->set_value(); });
  committed->get_future().wait();
}

Writer::Counts Writer::counts() {
  const std::scoped_lock lock(mutex_);
  counts_.queued_entries = std::ssize(queue_);
  counts_.unsent_bytes = sink_->unsent_bytes();
  return counts_;
}

void Writer::Run() {
  std::vector<Item> items;
  std::unique_lock lock(mutex_);
  for (bool last = false; !last;) {
    const auto urgent = [&] {
      return stopping_ || !waiters_.empty() || queue_.size() >= kGroupSize;
    };
    has_work_.wait_for(lock, kRetryPause, [&] { return urgent() || !queue_.empty(); });
    if (!queue_.empty()) has_work_.wait_for(lock, options_.commit_delay, urgent);
    last = stopping_;
    items.swap(queue_);
    queued_bytes_ = 0;
    const std::vector<std::function<void()>> waiters = std::exchange(waiters_, {});
    storing_ = true;
    lock.unlock();
    has_room_.notify_all();

    Store(items);
    for (const auto& done : waiters) done();
    items.clear();

    lock.lock();
    storing_ = false;
    last &= queue_.empty() && waiters_.empty();
  }
}

void Writer::Store(std::vector<Item>& items) {
  options_.before_commit(items);
  items.insert(items.begin(), std::move_iterator(held_back_.begin()),
               std::move_iterator(held_back_.end()));
  held_back_.clear();
  for (const auto& [attempt, gap] : gaps_) items.push_back({attempt, gap});
  if (items.empty()) return;
  if (!InsertPatiently(items)) {
    Discard(items);
    return;
  }
  gaps_.clear();
  options_.after_commit(items);
  const std::scoped_lock lock(mutex_);
  counts_.records += CountOf<Record>(items);
  counts_.rejects += CountOf<Reject>(items);
}

bool Writer::InsertPatiently(std::span<const Item> items) {
  while (true) {
    const auto started = std::chrono::steady_clock::now();
    failure_ = sink_->Insert(items);
    if (failure_.ok()) break;
    if (!failing_since_) {
      failing_since_ = started;
      spdlog::error(
          "the store cannot write ({}); unless that ends within {} ms, training goes on and its "
          "records are discarded",
          std::string(failure_.message()), options_.patience.count());
    }
    if (!patient_ || std::chrono::steady_clock::now() - *failing_since_ >= options_.patience) {
      return false;
    }
    std::this_thread::sleep_for(options_.commit_delay);
  }
  // A full disk may still have room for a gap's few bytes.
  const auto is_record = [](const Item& item) {
    return std::holds_alternative<Record>(item.entry);
  };
  if (std::ranges::any_of(items, is_record) && std::exchange(failing_since_, std::nullopt)) {
    spdlog::warn("the store is writing again; `healthpill runs` lists what it missed");
  }
  return true;
}

void Writer::Discard(std::vector<Item>& items) {
  ++losses_;
  int64_t discarded = 0;
  size_t held_bytes = 0;
  for (Item& item : items) {
    // The server makes these itself, and only once.
    const bool is_derived =
        std::holds_alternative<Finding>(item.entry) || std::holds_alternative<Fact>(item.entry);
    if (item.attempt->resends && !is_derived) continue;
    if (const auto* record = std::get_if<Record>(&item.entry)) {
      gaps_[item.attempt].Add({1, record->step, record->step, std::string(failure_.message())});
      ++discarded;
    } else if (is_derived || IsSentOnce(item.entry)) {
      held_bytes += BytesOf(item.entry);
      if (held_bytes < kQueueBytes) held_back_.push_back(std::move(item));
    }
  }
  const std::scoped_lock lock(mutex_);
  counts_.discarded_records += discarded;
}

}  // namespace healthpill::store
