// Reads a run step by step, with all its ranks side by side.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/timeline.h"

namespace healthpill::diagnosis {

struct RankStep {
  const store::StoredAttempt* attempt;
  store::StoredStep step;
  std::vector<Record> records;
};

// One step of each rank that has it, in ascending order.
using JobStep = std::vector<RankStep>;

// The lowest rank that has a shard of a tensor gets the whole tensor's record in its place, and the
// others lose theirs. Returns how many shards are left as they are, because others are missing.
int64_t MergeShards(JobStep& ranks);

// Of the steps that have records and, with `filter.only_bad`, bad ones. In ascending order.
absl::StatusOr<std::vector<int64_t>> StepNumbers(store::Reader& reader,
                                                 std::span<const Timeline> ranks,
                                                 const store::RecordFilter& filter = {});

// Holds a few steps at a time. What it is given must outlive it.
class JobSteps {
 public:
  JobSteps(store::Reader& reader, std::span<const Timeline> ranks, std::span<const int64_t> numbers,
           store::TensorIds tensors = std::nullopt)
      : reader_(reader), ranks_(ranks), unlisted_(numbers), tensors_(std::move(tensors)) {}

  // Call it once for each of the numbers.
  absl::StatusOr<JobStep> Next();

 private:
  absl::Status ListSteps();
  absl::Status ReadRecords();

  store::Reader& reader_;
  const std::span<const Timeline> ranks_;
  std::span<const int64_t> unlisted_;
  const store::TensorIds tensors_;
  std::deque<JobStep> listed_;
  size_t with_records_ = 0;  // The first so many of those.
};

}  // namespace healthpill::diagnosis
