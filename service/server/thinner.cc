#include "service/server/thinner.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/status_macros.h"
#include "service/text/text.h"

namespace healthpill::server {
namespace {

using diagnosis::SpareStep;

constexpr auto kPauseBetweenChecks = std::chrono::milliseconds(100);
// A pass reads all steps, so it frees a tenth of the limit at once.
constexpr int64_t kSlackDivisor = 10;
constexpr int64_t kBytesInARecord = 200;  // At most, so as not to remove more than is needed.

struct Removed {
  std::set<int64_t> ranks;
  int64_t steps = 0;
  int64_t records = 0;
  store::Interval numbers{INT64_MAX, INT64_MIN};
};

void LogRemoval(std::span<const SpareStep> steps) {
  std::map<std::string, Removed> runs;
  for (const auto& [attempt, step, worth] : steps) {
    Removed& run = runs[attempt->run];
    run.ranks.insert(attempt->rank);
    ++run.steps;
    run.records += step.records;
    run.numbers = {std::min(run.numbers.first, step.number),
                   std::max(run.numbers.last, step.number)};
  }
  for (const auto& [name, run] : runs) {
    spdlog::info("--max_store_bytes: removed {} of run {:?}, from {} between {} and {} on {}",
                 Counted(run.records, "record"), name, Counted(run.steps, "step"),
                 run.numbers.first, run.numbers.last, Counted(std::ssize(run.ranks), "rank"));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Thinner>> Thinner::Start(const store::Location& location,
                                                        int64_t most_bytes) {
  HP_ASSIGN_OR_RETURN(store::sqlite::Eraser eraser, store::sqlite::Eraser::Open(location.logdir));
  return std::unique_ptr<Thinner>(new Thinner(location, std::move(eraser), most_bytes));
}

Thinner::Thinner(store::Location location, store::sqlite::Eraser eraser, int64_t most_bytes)
    : location_(std::move(location)),
      most_bytes_(most_bytes),
      eraser_(std::move(eraser)),
      thread_(std::bind_front(&Thinner::Work, this)) {}

void Thinner::Work(const std::stop_token& stop) {
  int64_t bytes_when_done = 0;
  for (; !stop.stop_requested(); std::this_thread::sleep_for(kPauseBetweenChecks)) {
    const int64_t bytes = eraser_.Bytes().value_or(0);
    // If the last pass could not free enough, the next waits until the store has grown.
    if (bytes <= most_bytes_ || (bytes_when_done > most_bytes_ &&
                                 bytes < bytes_when_done + (most_bytes_ / kSlackDivisor))) {
      continue;
    }
    const absl::Status status = Thin(stop);
    bytes_when_done = status.ok() ? 0 : eraser_.Bytes().value_or(bytes);
    if (!std::exchange(has_warned_, !status.ok()) && !status.ok()) {
      spdlog::warn("the store stays above --max_store_bytes: {}", std::string(status.message()));
    }
  }
}

absl::Status Thinner::Thin(const std::stop_token& stop) {
  HP_ASSIGN_OR_RETURN(const auto reader, store::OpenReader(location_));
  HP_ASSIGN_OR_RETURN(const std::vector<store::StoredAttempt> attempts, reader->Attempts());
  std::vector<SpareStep> spare;
  std::map<const Attempt*, int64_t> run_starts;
  for (const store::AttemptSpan run : store::SplitByRun(attempts)) {
    HP_ASSIGN_OR_RETURN(const std::vector<SpareStep> of_run,
                        diagnosis::FindSpareSteps(*reader, run));
    spare.insert(spare.end(), of_run.begin(), of_run.end());
    const auto first = std::ranges::min_element(run, {}, &store::StoredAttempt::first_write_us);
    for (const Attempt& attempt : run) run_starts[&attempt] = first->first_write_us;
  }
  std::ranges::sort(spare, {}, [&](const SpareStep& each) {
    return std::tuple(each.worth, run_starts[each.attempt], each.attempt->number,
                      each.step.iteration);
  });

  size_t done = 0;
  const absl::Cleanup log = [&] { LogRemoval(std::span(spare).first(done)); };
  const int64_t target = most_bytes_ - (most_bytes_ / kSlackDivisor);
  HP_ASSIGN_OR_RETURN(int64_t bytes, eraser_.Bytes());
  // Steps of more worth wait for a fresh look, since those that came meanwhile should go first.
  const auto may_go = [&](size_t i) {
    return i < spare.size() && spare[i].worth == spare[0].worth;
  };
  while (bytes > target && may_go(done) && !stop.stop_requested()) {
    size_t end = done;
    for (int64_t records = 0; may_go(end) && records * kBytesInARecord < bytes - target;) {
      records += spare[end++].step.records;
    }
    HP_RETURN_IF_ERROR(Remove(std::span(spare).subspan(done, end - done)));
    done = end;
    HP_ASSIGN_OR_RETURN(bytes, eraser_.Bytes());
  }
  // Some trainers make up new names in each step.
  HP_ASSIGN_OR_RETURN(const int64_t bytes_of_names, eraser_.BytesOfNames());
  if (bytes_of_names > most_bytes_ / kSlackDivisor) {
    HP_RETURN_IF_ERROR(eraser_.EraseUnusedNames());
    HP_ASSIGN_OR_RETURN(bytes, eraser_.Bytes());
  }
  if (bytes <= most_bytes_ || done > 0) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "all that is left is the steps around failures, the newest steps, graphs and source; raise "
      "it, or make room with `healthpill delete`");
}

absl::Status Thinner::Remove(std::span<const SpareStep> steps) {
  std::map<const store::StoredAttempt*, std::vector<store::StoredStep>> by_attempt;
  for (const SpareStep& spare : steps) by_attempt[spare.attempt].push_back(spare.step);
  for (const auto& [attempt, own] : by_attempt) {
    HP_RETURN_IF_ERROR(eraser_.Thin(*attempt, own));
    for (const store::StoredStep& step : own) removed_records_ += step.records;
  }
  return absl::OkStatus();
}

}  // namespace healthpill::server
