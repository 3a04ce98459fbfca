// A failure that a trainer has told of, and whose pills are lost.
#pragma once

#include "absl/status/status.h"
#include "service/diagnosis/diagnosis.h"

namespace healthpill::diagnosis {

// For a diagnosis that has found nothing wrong: makes the earliest such failure its verdict. With a
// `step`, only one in that step counts.
absl::Status AdoptToldFailure(store::Reader& reader, store::AttemptSpan latest,
                              std::optional<int64_t> step, Diagnosis& diagnosis);

}  // namespace healthpill::diagnosis
