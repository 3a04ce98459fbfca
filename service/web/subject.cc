#include "service/web/subject.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "kernels/status_macros.h"

namespace healthpill::web {
namespace {

constexpr int64_t kDefaultColumns = 200;
constexpr int64_t kMostColumns = 2000;

absl::StatusOr<std::vector<store::StoredAttempt>> AttemptsAskedFor(const http::Request& request,
                                                                   store::Reader& reader) {
  const std::optional<std::string> asked = request.Text("run");
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredAttempt> attempts, reader.AttemptsOf(asked));
  if (attempts.empty()) {
    return absl::NotFoundError(asked ? fmt::format("there is no run {:?}", *asked)
                                     : "no trainer has sent anything yet");
  }
  const std::string run = diagnosis::LastWritten(attempts).run;
  std::erase_if(attempts, [&](const Attempt& attempt) { return attempt.run != run; });
  HP_ASSIGN_OR_RETURN(const std::optional<int64_t> number, request.Integer("attempt"));
  return diagnosis::AsOfAttempt(std::move(attempts), number);
}

absl::StatusOr<Span> SpanAskedFor(const http::Request& request) {
  HP_ASSIGN_OR_RETURN(const std::optional<int64_t> first, request.Integer("first"));
  HP_ASSIGN_OR_RETURN(const std::optional<int64_t> last, request.Integer("last"));
  HP_ASSIGN_OR_RETURN(const std::optional<int64_t> columns, request.Integer("columns"));
  const store::Interval all;
  return Span{
      {first.value_or(all.first), last.value_or(all.last)},
      static_cast<size_t>(std::clamp<int64_t>(columns.value_or(kDefaultColumns), 1, kMostColumns))};
}

}  // namespace

int64_t Subject::FirstHarmfulStep(const Attempt& attempt) const {
  constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
  const Attempt& latest =
      attempt.rank == timeline.rank()
          ? timeline.latest()
          : *std::prev(std::ranges::upper_bound(attempts, attempt.rank, {}, &Attempt::rank));
  if (attempt.number < latest.number) {
    const auto failed = std::ranges::find(diagnosis->failed_attempts, attempt.number,
                                          [](const auto& each) { return each.attempt.number; });
    return failed != diagnosis->failed_attempts.end() ? failed->origin.step : kNever;
  }
  const auto spread = std::ranges::find(diagnosis->spread, attempt.rank, &diagnosis::Spread::rank);
  if (spread != diagnosis->spread.end()) return spread->step;
  for (const diagnosis::UnfinishedStep& step : diagnosis->unfinished) {
    if (step.rank == attempt.rank && !step.turned_bad.empty()) return step.step;
  }
  return kNever;
}

absl::StatusOr<Subject> SubjectOf(const http::Request& request, store::Reader& reader,
                                  Diagnoses& diagnoses) {
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredAttempt> attempts,
                      AttemptsAskedFor(request, reader));
  HP_ASSIGN_OR_RETURN(auto diagnosis, diagnoses.Of(reader, attempts));
  HP_ASSIGN_OR_RETURN(const Span span, SpanAskedFor(request));
  const std::vector<store::StoredAttempt> latest = diagnosis::LatestAttempts(attempts);
  std::erase_if(attempts, [&](const Attempt& each) {
    return !std::ranges::binary_search(latest, each.rank, {}, &Attempt::rank);
  });

  HP_ASSIGN_OR_RETURN(const std::optional<int64_t> rank, request.Integer("rank"));
  const std::optional<diagnosis::Origin>& origin = diagnosis->origin;
  store::AttemptSpan own = std::ranges::equal_range(
      attempts, rank.value_or(origin ? origin->attempt.rank : -1), {}, &Attempt::rank);
  if (own.empty() && rank) return absl::NotFoundError(fmt::format("there is no rank {}", *rank));
  if (own.empty()) own = std::ranges::equal_range(attempts, attempts[0].rank, {}, &Attempt::rank);
  // Of jobs that overlap, the one that failed need not be the latest.
  const auto failed =
      std::ranges::find(own, origin ? origin->attempt.id : -1, &store::StoredAttempt::id);
  if (failed != own.end() && failed->last_write_us > own.back().first_write_us) own = {failed, 1};
  HP_ASSIGN_OR_RETURN(auto timelines, diagnosis::Timeline::OfRanks(reader, own));
  return Subject{reader, std::move(attempts), std::move(timelines[0]), std::move(diagnosis), span};
}

}  // namespace healthpill::web
