// A rank's tensors, in the orders in which the page shows them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/divergence/movers.h"
#include "service/web/subject.h"

namespace healthpill::web {

// A few of the steps, which between them have most of the tensors.
std::vector<store::StepKey> TypicalSteps(const Subject& subject, StepSpan steps);

// Their ids in the order of execution, and then those of rare tensors that the rank may have.
absl::StatusOr<std::vector<int64_t>> TensorsInOrder(const Subject& subject, StepSpan steps);

struct FirstMovers {
  std::optional<int64_t> step;  // That they led up to.
  diagnosis::Movers movers;
};

// Up to the failure, or else the last spike of the loss in the span, or else the span's end.
absl::StatusOr<FirstMovers> FindFirstMovers(const Subject& subject);

}  // namespace healthpill::web
