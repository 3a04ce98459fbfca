// Runs the rules on records as they are stored, so that they see every step of every rank.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "service/diagnosis/rules/archive.h"
#include "service/model/record.h"
#include "service/store/store.h"

namespace healthpill::diagnosis {

class AttemptChecker;

// Thread-safe.
class Checker {
 public:
  // With the store that the entries go to, the rules of a trainer that resumes are first shown what
  // it had done before. That is not done with ClickHouse, which may keep the writer waiting.
  explicit Checker(std::optional<store::Location> store = std::nullopt);
  ~Checker();

  // Takes each group of entries in turn, and appends the findings that began, changed or ended in
  // it.
  void Check(std::vector<Item>& items);

  // Forgets an attempt, and returns what its rules remembered.
  std::string Suspend(const Attempt& attempt);

  // Goes on from there, perhaps in another process of the same build. False if `memory` is cut
  // short.
  bool Resume(const Attempt& attempt, std::string_view memory);

 private:
  struct Followed {
    std::unique_ptr<AttemptChecker> checker;
    int64_t last_entry = 0;
  };

  using Key = std::tuple<std::string, int64_t, int64_t>;  // Run, rank and number.

  const std::optional<store::Location> store_;
  std::mutex mutex_;
  std::map<Key, Followed> attempts_;  // Guarded by mutex_.
  int64_t entries_ = 0;               // Guarded by mutex_.
};

// The Check of a new Checker.
std::function<void(std::vector<Item>&)> CheckRules(
    std::optional<store::Location> store = std::nullopt);

// Whether it has a pill, and is not of an evaluation.
inline bool IsOfTraining(const Record& record) {
  return !IsOfEvaluation(record) && record.dtype && std::holds_alternative<Pill>(record.summary);
}

// Chooses the tensors that rules follow: training's floating-point pills, except for terms inside
// the backward pass. Those, such as the reciprocal of a probability, jump all the time in healthy
// runs.
class TensorFilter {
 public:
  // A gradient is told from such a term by having the shape of some weight.
  void Learn(const Record& record) {
    if (record.role == Role::kWeight && record.shape) weight_shapes_.insert(*record.shape);
  }

  bool Admits(const Record& record) const {
    return IsOfTraining(record) && IsFloating(*record.dtype) &&
           (record.role != Role::kGradient || weight_shapes_.empty() ||
            (record.shape && weight_shapes_.contains(*record.shape)));
  }

  void Fields(Archive& archive) {
    std::vector<Shape> shapes(weight_shapes_.begin(), weight_shapes_.end());
    archive(shapes);
    weight_shapes_.insert(shapes.begin(), shapes.end());
  }

 private:
  absl::flat_hash_set<Shape> weight_shapes_;
};

}  // namespace healthpill::diagnosis
