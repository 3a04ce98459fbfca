#include "service/server/monitor.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "kernels/status_macros.h"
#include "service/diagnosis/report/terminal.h"
#include "service/model/loss/divergence.h"

namespace healthpill::server {
namespace {

// Keeps very short steps from costing a look each, and a slow store from being asked all the time.
constexpr auto kPauseBetweenLooks = std::chrono::milliseconds(20);
constexpr int kRestPerLook = 4;

// A victim's step may be stored before the culprit's, so a report waits for the other ranks.
constexpr auto kLongestWaitForRanks = std::chrono::seconds(2);

// Rules that compare ranks make no findings as records come, so they are run this often.
constexpr auto kPauseBetweenWarnings = std::chrono::seconds(60);
constexpr int kRestPerWarnings = 50;
// Before looking again for a finding that has yet to reach ClickHouse.
constexpr auto kPauseForFinding = std::chrono::seconds(1);

constexpr auto kLongestLastLook = std::chrono::milliseconds(500);
constexpr auto kSilenceUntilForgotten = std::chrono::hours(1);

bool HasReached(const diagnosis::Detector& detector, int64_t iteration) {
  const auto& steps = detector.steps();
  return std::any_of(steps.rbegin(), steps.rend(),
                     [&](const Step& step) { return step.ended && step.iteration >= iteration; });
}

absl::StatusOr<bool> HasArrived(store::Reader& reader, std::vector<store::StoredAttempt> attempts,
                                int64_t rank, const Finding& finding) {
  std::erase_if(attempts, [&](const Attempt& attempt) { return attempt.rank != rank; });
  if (attempts.empty()) return false;
  HP_ASSIGN_OR_RETURN(const auto stored, reader.Findings(attempts, INT64_MAX));
  return std::ranges::any_of(stored | std::views::join, [&](const Finding& each) {
    return each.is_confirmed && each.found_step == finding.found_step &&
           each.tensor == finding.tensor;
  });
}

}  // namespace

Monitor::Monitor(store::Location location, Report report)
    : location_(std::move(location)),
      report_(std::move(report)),
      work_(std::async(std::launch::async, &Monitor::Work, this)) {}

void Monitor::Notice(std::span<const Item> items) {
  {
    const std::scoped_lock lock(mutex_);
    const Attempt* attempt = nullptr;
    News* news = nullptr;
    for (const Item& item : items) {
      if (std::exchange(attempt, item.attempt.get()) != item.attempt.get() || news == nullptr) {
        news = &news_[attempt->run];
        news->ranks.insert(attempt->rank);
      }
      const auto* record = std::get_if<Record>(&item.entry);
      news->has_bad |= record != nullptr && HasNonFinite(record->summary);
      const auto* finding = std::get_if<Finding>(&item.entry);
      if (finding == nullptr || !finding->is_confirmed) continue;
      news->finding = {attempt->rank, *finding};
      news->has_divergence |= finding->kind == Divergence::kKind;
    }
  }
  Wake();
}

void Monitor::Wake() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(woken_, true)) wake_.notify_one();
}

void Monitor::Stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  wake_.notify_one();
  work_.wait_for(kLongestLastLook);
}

void Monitor::Work() {
  bool was_failing = false;
  std::chrono::duration<double> rest = kPauseBetweenLooks;
  for (bool last = false; !last;) {
    Clock::time_point due = Clock::now() + kSilenceUntilForgotten;
    for (const auto& [name, run] : runs_)
      due = std::min(due, run.failed_at.value_or(run.warnings_due));
    std::unique_lock lock(mutex_);
    wake_.wait_for(lock, rest, [&] { return stopping_; });
    wake_.wait_until(lock, due, [&] { return woken_ || stopping_; });
    woken_ = false;
    last = stopping_;
    const std::map<std::string, News> news = std::exchange(news_, {});
    lock.unlock();

    const Clock::time_point start = Clock::now();
    const absl::Status status = Look(news, last);
    rest = std::max<std::chrono::duration<double>>(
        {kPauseBetweenLooks, location_.lag(), kRestPerLook * (Clock::now() - start)});
    if (!std::exchange(was_failing, !status.ok()) && !status.ok()) {
      spdlog::warn("the live diagnosis cannot read the store: {}", std::string(status.message()));
    }
  }
}

absl::Status Monitor::Look(const std::map<std::string, News>& news, bool last) {
  for (const auto& [name, of_run] : news) {
    Run& run = runs_[name];
    run.news.ranks.insert(of_run.ranks.begin(), of_run.ranks.end());
    run.news.has_bad |= of_run.has_bad;
    run.last_news = Clock::now();
    if (of_run.finding) run.news.finding = of_run.finding;
    const auto wait = of_run.finding ? std::chrono::seconds(0) : kPauseBetweenWarnings;
    if (of_run.has_divergence && !run.is_diverged) run.rested_at = run.last_news;
    run.warnings_due = std::min(run.warnings_due, std::max(run.rested_at, run.last_news + wait));
  }
  std::erase_if(runs_, [](const auto& entry) {
    return Clock::now() - entry.second.last_news > kSilenceUntilForgotten;
  });
  for (auto& [name, run] : runs_) {
    if (run.news.has_bad) HP_RETURN_IF_ERROR(LookAtRun(name, run, last));
    if (Clock::now() >= run.warnings_due) HP_RETURN_IF_ERROR(LogWarnings(name, run));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<store::StoredAttempt>> Monitor::AttemptsOf(const std::string& run) {
  if (!reader_) {
    HP_ASSIGN_OR_RETURN(reader_, store::OpenReader(location_));
  }
  return reader_->AttemptsOf(run);
}

absl::Status Monitor::LogWarnings(const std::string& name, Run& run) {
  const Clock::time_point start = Clock::now();
  run.warnings_due = start + kPauseBetweenWarnings;  // If the store cannot be read.
  HP_ASSIGN_OR_RETURN(const std::vector<store::StoredAttempt> attempts, AttemptsOf(name));
  if (const auto& awaited = run.news.finding) {
    HP_ASSIGN_OR_RETURN(const bool has_arrived,
                        HasArrived(*reader_, attempts, awaited->first, awaited->second));
    if (!has_arrived) {
      run.warnings_due = Clock::now() + kPauseForFinding;
      return absl::OkStatus();
    }
    run.news.finding.reset();
  }
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredAttempt> own,
                      diagnosis::CurrentAttempts(*reader_, attempts));
  std::erase_if(own, [&](const store::StoredAttempt& attempt) {
    return !run.news.ranks.contains(attempt.rank) || run.reported.contains(attempt.id);
  });
  HP_ASSIGN_OR_RETURN(const diagnosis::Diagnosis diagnosis, diagnosis::Diagnose(*reader_, own));
  for (const diagnosis::Warning& warning : diagnosis.warnings.list) {
    // Each spike of the loss is news, whichever tensor it is laid to.
    const std::string subject =
        warning.kind == "loss_spike" ? std::to_string(warning.first_step) : warning.tensor;
    if (warning.is_confirmed && run.warned.emplace(warning.kind, warning.rank, subject).second) {
      spdlog::warn("run {:?}, {}", name, ToText(WarningLine(warning)));
    }
  }
  if (diagnosis.has_surely_diverged() && !run.is_diverged) report_(diagnosis);
  run.is_diverged = diagnosis.has_surely_diverged();
  run.warnings_due = Clock::time_point::max();
  run.rested_at = Clock::now() + kRestPerWarnings * (Clock::now() - start);
  return absl::OkStatus();
}

absl::Status Monitor::LookAtRun(const std::string& name, Run& run, bool last) {
  HP_ASSIGN_OR_RETURN(const std::vector<store::StoredAttempt> attempts, AttemptsOf(name));
  HP_ASSIGN_OR_RETURN(const std::vector<store::StoredAttempt> latest,
                      diagnosis::CurrentAttempts(*reader_, attempts));
  std::erase_if(run.followed, [&](const auto& entry) {
    return std::ranges::count(latest, entry.first, &store::StoredAttempt::id) == 0;
  });
  for (const store::StoredAttempt& attempt : latest) {
    if (!run.news.ranks.contains(attempt.rank) || run.reported.contains(attempt.id)) continue;
    Rank& rank =
        run.followed.try_emplace(attempt.id, diagnosis::Detector(*reader_, attempt)).first->second;
    if (rank.last_write_us == attempt.last_write_us) continue;
    HP_RETURN_IF_ERROR(rank.detector.Advance(diagnosis::Detector::Extent::kSettledSteps));
    rank.detector.ForgetOldSteps();
    rank.last_write_us = attempt.last_write_us;
  }

  const auto failed = std::ranges::find_if(
      run.followed, [](const auto& entry) { return entry.second.detector.failure().has_value(); });
  if (failed == run.followed.end()) {
    run.failed_at.reset();
    return absl::OkStatus();
  }
  const int64_t iteration = failed->second.detector.failure()->snapshot.step().iteration;
  const bool all_in = std::ranges::count_if(run.followed, [&](const auto& entry) {
                        return HasReached(entry.second.detector, iteration);
                      }) == std::ssize(latest);
  if (!run.failed_at) run.failed_at = Clock::now();
  if (!all_in && !last && Clock::now() - *run.failed_at < kLongestWaitForRanks + location_.lag()) {
    return absl::OkStatus();
  }

  HP_ASSIGN_OR_RETURN(const diagnosis::Diagnosis diagnosis,
                      diagnosis::Diagnose(*reader_, attempts));
  for (const store::StoredAttempt& attempt : latest) run.reported.insert(attempt.id);
  run.followed.clear();
  run.failed_at.reset();
  if (diagnosis.verdict == diagnosis::Verdict::kNonFinite) report_(diagnosis);
  return absl::OkStatus();
}

}  // namespace healthpill::server
