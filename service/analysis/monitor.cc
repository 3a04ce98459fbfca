#include "service/analysis/monitor.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "kernels/status_macros.h"

namespace healthpill::analysis {
namespace {

// Keeps very short steps from costing a look each.
constexpr auto kPauseBetweenLooks = std::chrono::milliseconds(20);

// A victim's step may be stored before the culprit's, so a report waits for the other ranks.
constexpr auto kLongestWaitForRanks = std::chrono::seconds(2);

bool HasReached(const Detector& detector, int64_t iteration) {
  const auto& steps = detector.steps();
  return std::any_of(steps.rbegin(), steps.rend(),
                     [&](const Step& step) { return step.ended && step.iteration >= iteration; });
}

}  // namespace

Monitor::Monitor(store::Reader reader, Report report)
    : reader_(std::move(reader)),
      report_(std::move(report)),
      started_us_(std::chrono::system_clock::now().time_since_epoch() /
                  std::chrono::microseconds(1)),
      thread_(&Monitor::Run, this) {}

Monitor::~Monitor() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Monitor::Wake() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(woken_, true)) wake_.notify_one();
}

void Monitor::Run() {
  absl::Status logged;
  for (bool last = false; !last;) {
    {
      std::unique_lock lock(mutex_);
      wake_.wait_for(lock, kPauseBetweenLooks, [&] { return stopping_; });
      if (failed_at_.empty()) wake_.wait(lock, [&] { return woken_ || stopping_; });
      woken_ = false;
      last = stopping_;
    }
    const absl::Status status = Look(last);
    if (!status.ok() && status != std::exchange(logged, status)) {
      spdlog::warn("the live diagnosis cannot read the store: {}", std::string(status.message()));
    }
  }
}

absl::Status Monitor::Look(bool last) {
  HP_ASSIGN_OR_RETURN(const std::vector<store::StoredAttempt> attempts, reader_.Attempts());
  std::map<std::string, std::vector<store::StoredAttempt>> runs;
  for (const store::StoredAttempt& attempt : attempts) runs[attempt.run].push_back(attempt);
  for (const auto& [name, of_run] : runs) HP_RETURN_IF_ERROR(LookAtRun(of_run, last));
  return absl::OkStatus();
}

absl::Status Monitor::LookAtRun(const std::vector<store::StoredAttempt>& attempts, bool last) {
  const std::string& run = attempts[0].run;
  std::vector<Watched*> ranks;
  for (const store::StoredAttempt& attempt : LatestAttempts(attempts)) {
    if (attempt.last_write_us < started_us_) continue;
    std::unique_ptr<Watched>& watched = watched_[{run, attempt.rank}];
    if (!watched || watched->detector.attempt().id != attempt.id) {
      watched = std::make_unique<Watched>(Watched{Detector(reader_, attempt)});
    }
    if (watched->reported) continue;
    ranks.push_back(watched.get());
    if (std::exchange(watched->last_write_us, attempt.last_write_us) == attempt.last_write_us) {
      continue;
    }
    HP_RETURN_IF_ERROR(watched->detector.Advance(Detector::Extent::kSettledSteps));
  }

  const auto failed = std::ranges::find_if(
      ranks, [](const Watched* rank) { return rank->detector.failure().has_value(); });
  if (failed == ranks.end()) {
    failed_at_.erase(run);
    return absl::OkStatus();
  }
  const int64_t iteration = (*failed)->detector.failure()->snapshot.step().iteration;
  const bool all_in = std::ranges::all_of(
      ranks, [&](const Watched* rank) { return HasReached(rank->detector, iteration); });
  const Clock::time_point since = failed_at_.try_emplace(run, Clock::now()).first->second;
  if (!all_in && !last && Clock::now() - since < kLongestWaitForRanks) return absl::OkStatus();

  failed_at_.erase(run);
  for (Watched* rank : ranks) rank->reported = true;
  HP_ASSIGN_OR_RETURN(const Diagnosis diagnosis, Diagnose(reader_, attempts));
  if (diagnosis.verdict == Verdict::kNonFinite) report_(diagnosis);
  return absl::OkStatus();
}

}  // namespace healthpill::analysis
