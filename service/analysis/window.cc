#include "service/analysis/window.h"

#include <algorithm>
#include <iterator>

#include "kernels/status_macros.h"

namespace healthpill::analysis {

absl::StatusOr<Window> LoadWindow(store::Reader& reader, const store::StoredAttempt& attempt,
                                  const std::vector<store::StoredStep>& steps) {
  Window window;
  for (const store::StoredStep& step : steps) {
    HP_ASSIGN_OR_RETURN(std::vector<Record> records, reader.Records(attempt, step.number));
    for (Record& record : records) {
      if (!record.dtype || !IsFloating(*record.dtype) ||
          !std::holds_alternative<Pill>(record.summary)) {
        continue;
      }
      History& history = window[{record.tensor, record.role}];
      if (!history.empty() && history.back().record.step == step.number) {
        KeepMoreTelling(history.back().record, record);
      } else {
        history.push_back({step.iteration, std::move(record)});
      }
    }
  }
  return window;
}

void KeepMoreTelling(Record& kept, const Record& later) {
  const Kinds had = NonFiniteKinds(kept.summary);
  const Kinds has = NonFiniteKinds(later.summary);
  if ((has & ~had) != 0 || (has == had && Magnitude(later.summary) > Magnitude(kept.summary))) {
    kept = later;
  }
}

std::vector<store::StoredStep> TrainingSteps(const std::vector<store::StoredStep>& steps) {
  std::map<std::optional<int64_t>, int64_t> records;
  for (const store::StoredStep& step : steps) records[step.graph] += step.records;
  const auto most =
      std::ranges::max_element(records, {}, [](const auto& entry) { return entry.second; });
  std::vector<store::StoredStep> training;
  std::ranges::copy_if(steps, std::back_inserter(training), [&](const store::StoredStep& step) {
    return step.graph == most->first && step.records > 0;
  });
  return training;
}

}  // namespace healthpill::analysis
