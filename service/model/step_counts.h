// What a store knows of a step's records without reading them.
#pragma once

#include <cstdint>

#include "service/model/record.h"

namespace healthpill {

struct StepCounts {
  // A pattern is a sum of fingerprints, cut to these bits so that two add up without overflow.
  static constexpr int64_t kPatternBits = (int64_t{1} << 62) - 1;
  // Gradients leave these bits of it alone.
  static constexpr int64_t kBitsWithoutGradients = (int64_t{1} << 31) - 1;

  int64_t records = 0;
  int64_t bad_records = 0;  // Those with a NaN or an Inf.
  // Equal for two steps, of any ranks, in which the same tensors have the same non-finite kinds.
  int64_t pattern = 0;

  bool operator==(const StepCounts&) const = default;

  void Add(const Record& record) {
    ++records;
    if (const Kinds kinds = NonFiniteKinds(record.summary); kinds != 0) AddBad(record, kinds);
  }

  void Add(const StepCounts& more) {
    records += more.records;
    bad_records += more.bad_records;
    pattern = (pattern + more.pattern) & kPatternBits;
  }

  // For a record that is in `records` already.
  void AddBad(const Record& tensor, Kinds kinds);
};

}  // namespace healthpill
