#include "service/diagnosis/told_failure.h"

#include <algorithm>

#include "kernels/status_macros.h"
#include "service/model/cause.h"
#include "service/model/loss/divergence.h"

namespace healthpill::diagnosis {
namespace {

// If so, that finding has been judged, and the loss has come back.
absl::StatusOr<bool> HasStoredDivergence(store::Reader& reader,
                                         const store::StoredAttempt& attempt) {
  HP_ASSIGN_OR_RETURN(const auto findings, reader.Findings({&attempt, 1}, INT64_MAX));
  return std::ranges::any_of(findings[0], [](const Finding& each) {
    return each.kind == Divergence::kKind && each.is_confirmed;
  });
}

void Adopt(const store::StoredAttempt& attempt, const ToldFailure& told, Diagnosis& diagnosis) {
  const Record& record = told.origin;
  diagnosis.verdict = told.is_divergence ? Verdict::kDiverged : Verdict::kNonFinite;
  diagnosis.origin = {.attempt = attempt,
                      .step = {record.step, record.step},
                      .record = record,
                      .source = told.source,
                      .why = told.why,
                      .is_told = true,
                      .blind_spots = {diagnosis.blind_spots.begin(), diagnosis.blind_spots.end()}};
}

}  // namespace

absl::Status AdoptToldFailure(store::Reader& reader, store::AttemptSpan latest,
                              std::optional<int64_t> step, Diagnosis& diagnosis) {
  HP_ASSIGN_OR_RETURN(const auto facts, reader.Facts(latest));
  for (size_t i = 0; i < latest.size(); ++i) {
    for (const Fact& fact : facts[i]) {
      const std::optional<ToldFailure> told = ToFailure(fact);
      if (!told || fact.step != step.value_or(fact.step) ||
          (diagnosis.origin && diagnosis.origin->step.number <= fact.step)) {
        continue;
      }
      HP_ASSIGN_OR_RETURN(const bool is_judged,
                          told->is_divergence ? HasStoredDivergence(reader, latest[i]) : false);
      if (!is_judged) Adopt(latest[i], *told, diagnosis);
    }
  }
  return absl::OkStatus();
}

}  // namespace healthpill::diagnosis
