// Finds the tensors that moved before the loss did, while all was still finite.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/reader.h"

namespace healthpill::diagnosis {

// One tensor over the steps that led to an origin, and last in the origin's own.
using RunUp = std::vector<Record>;

struct Mover {
  RunUp run_up;  // It goes on to the step in which the loss rose.
  Record first;  // In which it moved.
  // Its root mean square before that, and at the end of the run-up.
  double before = 0;
  double after = 0;
  bool is_data = false;
};

struct Movers {
  // In the order in which they moved. If none did so suddenly, those that grew most come first.
  std::vector<Mover> list;
  bool are_sudden = true;
  int64_t weights = 0;  // How many were seen.
  RunUp learning_rate;
};

inline constexpr size_t kStepsSearchedForMovers = 48;

// `steps` are the last of that many, up to the one in which `loss` rose. The loss is among the
// movers, unless its name is empty or its record is gone.
absl::StatusOr<Movers> FindMovers(store::Reader& reader, std::span<const store::StepKey> steps,
                                  const std::string& loss);

}  // namespace healthpill::diagnosis
