// Where two runs first differ, and how that grows.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/trace/origin.h"
#include "service/store/reader.h"

namespace healthpill::diagnosis {

struct ComparedRun {
  store::Reader& reader;
  std::vector<store::StoredAttempt> attempts;  // At least one.
};

// One run's side of a pair of records.
struct ComparedRecord {
  store::StoredAttempt attempt;
  Step step;
  Record record;
};

struct FirstDifference {
  std::array<ComparedRecord, 2> sides;
  double size = 0;  // See difference.h.
  std::optional<SourceLine> source;
};

// The difference in one tensor, on whichever rank has the most, in two steps.
struct Drift {
  Record tensor;  // Only its name and role are set.
  int64_t first_step = 0;
  double first_size = 0;
  int64_t last_step = 0;
  double last_size = 0;
};

// What only one run has.
struct Unmatched {
  int64_t ranks = 0;
  int64_t steps = 0;
  int64_t tensors = 0;
  int64_t pills = 0;  // In the steps and ranks that were compared.
};

struct Comparison {
  std::array<std::string, 2> runs;
  double tolerance = 0;
  int64_t steps = 0;  // That were compared, as are the pills.
  int64_t pills = 0;
  // Left out, because the runs split their batches among different numbers of ranks.
  int64_t pills_of_other_data = 0;
  int64_t records_without_pills = 0;  // Of these, only shapes and counts of NaN were compared.
  std::array<Unmatched, 2> unmatched;
  std::optional<FirstDifference> first;
  std::vector<Drift> drifts;  // Those that grow fastest, in that order.
};

// Stops a few steps after the first difference that is past the tolerance. Fails if the runs have
// no pill in common.
absl::StatusOr<Comparison> Compare(const ComparedRun& a, const ComparedRun& b, double tolerance);

}  // namespace healthpill::diagnosis
