#include "service/store/writer.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "kernels/status_macros.h"

namespace healthpill::store {
namespace {

constexpr size_t kGroupSize = 4096;
constexpr size_t kQueueSize = 4 * kGroupSize;

}  // namespace

absl::StatusOr<std::unique_ptr<Writer>> Writer::Open(const std::filesystem::path& logdir,
                                                     WriterOptions options) {
  HP_ASSIGN_OR_RETURN(Inserter inserter, Inserter::Open(logdir));
  HP_ASSIGN_OR_RETURN(AttemptCounts attempts, inserter.CountAttempts());
  return std::unique_ptr<Writer>(
      new Writer(std::move(inserter), std::move(attempts), std::move(options)));
}

Writer::Writer(Inserter inserter, AttemptCounts attempts, WriterOptions options)
    : options_(std::move(options)),
      inserter_(std::move(inserter)),
      attempts_(std::move(attempts)),
      thread_(&Writer::Run, this) {}

Writer::~Writer() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_one();
  thread_.join();
  inserter_.Checkpoint();
  for (const auto& [attempt, count] : discarded_) {
    spdlog::error("{} records of run {:?}, rank {} were never stored", count, attempt->run,
                  attempt->rank);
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
  std::unique_lock lock(mutex_);
  has_room_.wait(lock, [&] { return queue_.size() < kQueueSize; });
  queue_.push_back({std::move(attempt), std::move(entry)});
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

void Writer::Run() {
  std::vector<Item> items;
  std::unique_lock lock(mutex_);
  while (!stopping_ || !queue_.empty() || !waiters_.empty()) {
    const auto urgent = [&] {
      return stopping_ || !waiters_.empty() || queue_.size() >= kGroupSize;
    };
    has_work_.wait(lock, [&] { return urgent() || !queue_.empty(); });
    has_work_.wait_for(lock, options_.commit_delay, urgent);
    items.swap(queue_);
    const std::vector<std::function<void()>> waiters = std::exchange(waiters_, {});
    storing_ = true;
    lock.unlock();
    has_room_.notify_all();

    if (!items.empty()) Store(items);
    for (const auto& done : waiters) done();
    items.clear();

    lock.lock();
    storing_ = false;
  }
}

void Writer::Store(std::vector<Item>& items) {
  for (const auto& [attempt, count] : discarded_) {
    const std::string reason =
        fmt::format("{} records were discarded because the store could not write: {}", count,
                    std::string(failure_.message()));
    items.push_back({attempt, Reject{.reason = reason}});
  }

  while (true) {
    const auto started = std::chrono::steady_clock::now();
    const absl::Status status = inserter_.Insert(items);
    if (status.ok()) break;
    failure_ = status;
    if (!failing_since_) {
      failing_since_ = started;
      spdlog::error(
          "the store cannot write ({}); unless that ends within {} ms, training goes on and its "
          "records are discarded",
          std::string(status.message()), options_.patience.count());
    }
    if (std::chrono::steady_clock::now() - *failing_since_ >= options_.patience) {
      for (const Item& item : items) {
        if (std::holds_alternative<Record>(item.entry) && !item.attempt->resends) {
          ++discarded_[item.attempt];
        }
      }
      ++losses_;
      return;
    }
    std::this_thread::sleep_for(options_.commit_delay);
  }

  if (failing_since_) {
    spdlog::warn("the store is writing again; `healthpill runs` lists what it missed");
  }
  failing_since_.reset();
  discarded_.clear();
  options_.after_commit(items);
}

}  // namespace healthpill::store
