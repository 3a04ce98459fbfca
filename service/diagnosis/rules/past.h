// What a resumed trainer had done before, so that its rules need not start from nothing.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/store.h"

namespace healthpill::diagnosis {

// Opens the store when it is first needed. Keep it briefly, as it lists a run's attempts only once.
class Past {
 public:
  explicit Past(const std::optional<store::Location>& store) : store_(store) {}

  // Records and steps, in order.
  struct Entries {
    std::vector<Entry> first;   // The loss of the run's first steps.
    std::vector<Entry> latest;  // The loss of its latest steps, and all of the very last.
  };

  // Nothing if the store cannot be read, which its writer reports.
  Entries Before(const Attempt& attempt, int64_t step);

 private:
  absl::StatusOr<store::AttemptSpan> AttemptsOfRank(const Attempt& attempt);
  absl::StatusOr<Entries> Load(const Attempt& attempt, int64_t step);

  const std::optional<store::Location>& store_;
  std::unique_ptr<store::Reader> reader_;
  std::map<std::string, std::vector<store::StoredAttempt>> attempts_;  // By run.
};

}  // namespace healthpill::diagnosis
