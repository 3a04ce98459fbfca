// Walks one attempt's steps, and finds the first in which something went wrong.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/diagnosis/trace/snapshot.h"
#include "service/diagnosis/trace/tracer.h"
#include "service/model/skipped_steps.h"
#include "service/model/trainer_facts.h"
#include "service/store/reader.h"

namespace healthpill::diagnosis {

struct Failure {
  Snapshot snapshot;
  Records origins;                // In the snapshot. Earliest first, and at least one.
  std::optional<Record> reached;  // Nothing if the failure is an endless run of skipped steps.
};

// Reads a step's bad records only when their pattern is new, and the whole step only when a
// tensor has a kind of value that is new for it. So its work hardly grows with the number of
// healthy records.
class Detector {
 public:
  // The reader must outlive it.
  Detector(store::Reader& reader, store::StoredAttempt attempt);

  // Goes through the steps that it has not seen, up to the first failure.
  enum class Extent {
    kSettledSteps,  // Steps whose verdict more records could not change.
    kAllSteps,
  };
  absl::Status Advance(Extent extent);

  // Judges one step by itself, against the baseline from before the first failure.
  absl::StatusOr<std::optional<Failure>> JudgeStep(int64_t number);
  // The same, but an update that the trainer dropped counts as a failure.
  absl::StatusOr<std::optional<Failure>> ExplainStep(int64_t number);

  // A step that Advance has listed, with its records.
  absl::StatusOr<Snapshot> Load(size_t index);

  absl::StatusOr<TrainerFacts> LoadTrainerFacts();

  const store::StoredAttempt& attempt() const { return attempt_; }
  // In these, `iteration` counts the training steps of all graphs.
  const std::vector<store::StoredStep>& steps() const { return steps_; }
  // In steps(), of the first step with this number or a higher one.
  size_t IndexOf(int64_t number) const;
  const std::optional<Failure>& failure() const { return failure_; }

  // Steps whose bad gradients were not applied.
  const std::vector<int64_t>& skipped_steps() const { return skipped_steps_; }

  // Whether on_failure="skip" left out any of those.
  bool has_dropped_steps() const { return !dropped_steps_.empty(); }

  // Tensors whose non-finite values were absorbed, each as it was first seen.
  const std::vector<Record>& expected() const { return expected_; }

  // The patterns of steps that are known to be harmless.
  const std::set<int64_t>& harmless_patterns() const { return harmless_patterns_; }

  // The numbers of the steps on which the verdict rests.
  std::set<int64_t> EvidenceSteps() const;

  // For a caller that follows a run for days, and wants only its failure.
  void ForgetOldSteps();

 private:
  absl::Status ListSteps();
  int64_t TrainingIteration(const Step& step);
  absl::Status Visit(size_t index);
  void NoteAbsorbed(const Snapshot& now, bool skipped);
  absl::Status NoteSkipped(Snapshot now, size_t index);
  absl::Status FailAtBadLoss(int64_t number);
  absl::StatusOr<bool> HasNewKinds(const store::StoredStep& step);
  absl::StatusOr<std::optional<Failure>> Judge(Snapshot& now, size_t index);
  absl::StatusOr<bool> EndedTraining(const Snapshot& now, size_t index, const Records& loose_ends);
  absl::StatusOr<std::span<const Fact>> LoadFacts();
  absl::StatusOr<bool> WasDropped(int64_t number);
  absl::StatusOr<bool> WasSkipped(const Snapshot& now, size_t index);
  absl::StatusOr<std::shared_ptr<const Dataflow>> FlowOf(const Step& step);

  // The nearest step that ran the same graph, in the direction +1 or -1.
  std::optional<size_t> Neighbour(size_t index, int direction) const;

  store::Reader& reader_;
  const store::StoredAttempt attempt_;
  const NamePattern watch_;
  std::map<int64_t, std::shared_ptr<const Dataflow>> flows_;
  std::map<int64_t, int64_t> training_runs_;  // How often each training graph has run.
  int64_t all_training_runs_ = 0;

  std::vector<store::StoredStep> steps_;
  std::optional<std::vector<Fact>> facts_;  // Loaded when first needed after those steps.
  std::set<int64_t> dropped_steps_;         // From those facts.
  size_t visited_ = 0;
  Baseline baseline_;
  std::set<int64_t> harmless_patterns_;
  std::vector<size_t> with_new_kinds_;  // Indices of steps.
  std::optional<Failure> failure_;
  std::vector<int64_t> skipped_steps_;
  std::vector<Record> expected_;
  std::set<std::string> expected_names_;
  int64_t steps_with_absorbed_gradients_ = 0;

  // Skipped steps in a row.
  struct Streak {
    Snapshot first;
    size_t last = 0;  // The index of the latest step.
    int64_t length = 0;
    std::vector<int64_t> bad_losses;  // The numbers of its latest steps, if their losses are bad.
  };
  std::map<std::optional<int64_t>, Streak> streaks_;  // The latest of each graph.
};

}  // namespace healthpill::diagnosis
