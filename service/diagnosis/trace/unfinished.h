// A step that stopped short, as after a shape error or a crash.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "service/diagnosis/trace/detector.h"
#include "service/diagnosis/trace/origin.h"
#include "service/diagnosis/trace/snapshot.h"

namespace healthpill::diagnosis {

// An op that had all its inputs, and gave no output.
struct StuckOp {
  std::string node;
  std::string op;
  std::vector<Input> inputs;
};

struct UnfinishedStep {
  int64_t rank = 0;
  int64_t step = 0;
  bool ended = false;  // If not, it may be still running.
  bool has_loss = false;
  std::vector<Record> last_records;
  std::vector<StuckOp> stuck;
  std::vector<Record> turned_bad;  // The first few, which have done no harm so far.
};

// Whether `now`, the detector's step at this index, has less than the steps before it.
absl::StatusOr<bool> IsShort(Detector& detector, size_t index, const Snapshot& now);

// Without edges, a step is unfinished if it `is_short`.
std::optional<UnfinishedStep> FindUnfinished(const Snapshot& now, int64_t rank, bool is_short);

}  // namespace healthpill::diagnosis
