// A rank's scalars over time, and the norm of its gradients.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/model/loss/step_loss.h"
#include "service/web/subject.h"

namespace healthpill::web {

struct Curve {
  enum class Kind : uint8_t { kLoss, kGradientNorm, kLearningRate, kScalar };

  struct Point {
    int64_t step;
    double value;
  };

  Kind kind;
  std::string name;  // Empty for the gradients' norm.
  Role role;
  std::vector<Point> points;  // The lowest and the highest of each column.
};

// In the order of their kinds. It reads a bounded number of records.
absl::StatusOr<std::vector<Curve>> LoadCurves(const Subject& subject);

// Of one step's records.
StepLoss LossOf(std::span<const Record> records);

}  // namespace healthpill::web
