// The steps of one rank's file, and the sections of the file that have their records.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "service/store/reader.h"

namespace healthpill::files {

// Steps in a row that differ only in their numbers are one range, so that a long run is quick to
// list and to sum up.
class StepList {
 public:
  using Sections = std::vector<uint32_t>;

  struct Range {
    store::StoredStep step;  // The first.
    int64_t last = 0;        // Its number.
    Sections sections;

    int64_t count() const { return last - step.number + 1; }
  };

  // Takes the parts of these steps that lie in a section. Sections come in their order. Anything
  // replaces a summary, and a summary replaces nothing else.
  void Add(const store::StoredStep& first, int64_t last, uint32_t section);

  // Null if there is no such step.
  const Range* Find(int64_t number) const;

  // These are as a store::Reader's, for one attempt.
  std::vector<store::StoredStep> Steps(store::Interval numbers) const;
  std::vector<store::StepGroup> Groups() const;
  std::vector<store::Digest> Digests(store::Interval numbers, uint64_t part_width) const;

 private:
  using Ranges = std::map<int64_t, Range>;  // By their last numbers.

  void Append(Range range);
  void AddOne(const store::StoredStep& step, uint32_t section);
  void CutBefore(int64_t number);
  void ForEach(store::Interval numbers, const std::function<void(const Range&)>& visit) const;

  Ranges ranges_;
};

}  // namespace healthpill::files
