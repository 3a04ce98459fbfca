// What the contents of a rank's file say of a stretch of it. collector.proto explains the fields.
#pragma once

#include <cstdint>
#include <vector>

#include "service/model/step_counts.h"
#include "service/recorder/row.h"

namespace healthpill::recorder {

struct StepRange {
  int64_t first = 0;
  int64_t count = 1;
  Outcome outcome = Outcome::kPending;
  bool is_light = false;
  bool is_summary = false;
  StepCounts counts;
};

struct Section {
  int64_t begin = 0;
  int64_t end = 0;
  std::vector<StepRange> steps;
  std::vector<int64_t> note_offsets;
};

}  // namespace healthpill::recorder
