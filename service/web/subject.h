// What a request from the page is about.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/diagnosis.h"
#include "service/diagnosis/timeline.h"
#include "service/http/route.h"
#include "service/web/diagnoses.h"
#include "service/web/span.h"

namespace healthpill::web {

struct Subject {
  store::Reader& reader;
  std::vector<store::StoredAttempt> attempts;  // Of the ranks that the run has now.
  diagnosis::Timeline timeline;                // Of the chosen rank.
  std::shared_ptr<const diagnosis::Diagnosis> diagnosis;
  Span span;

  const store::StoredAttempt& attempt() const { return timeline.latest(); }

  // The first step in which an attempt's non-finite values count as a failure, or INT64_MAX.
  int64_t FirstHarmfulStep(const Attempt& attempt) const;
};

absl::StatusOr<Subject> SubjectOf(const http::Request& request, store::Reader& reader,
                                  Diagnoses& diagnoses);

}  // namespace healthpill::web
