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

  const store::StoredAttempt& rank() const { return timeline.latest(); }

  // From which on an attempt's new kinds of value are part of a failure.
  int64_t FirstHarmfulStep(const Attempt& attempt) const;
};

absl::StatusOr<Subject> SubjectOf(const http::Request& request, store::Reader& reader,
                                  Diagnoses& diagnoses);

}  // namespace healthpill::web
