#include "service/web/map.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "kernels/status_macros.h"
#include "service/diagnosis/rules/warnings.h"

namespace healthpill::web {
namespace {

using Steps = std::vector<store::StoredStep>;
using StepSpan = std::span<const store::StoredStep>;

// For one map, of all records and of bad ones. Each is some 50 ms of work.
constexpr int64_t kRecordBudget = 150'000;
constexpr int64_t kBadRecordBudget = 200'000;
constexpr int64_t kStepCost = 64;  // In records.
constexpr size_t kMostStepsToOrder = 16;

// From which on a rank's new kinds of value are part of the failure.
int64_t FirstHarmfulStep(const diagnosis::Diagnosis& diagnosis, int64_t rank) {
  const auto spread = std::ranges::find(diagnosis.spread, rank, &diagnosis::Spread::rank);
  if (spread != diagnosis.spread.end()) return spread->step;
  for (const diagnosis::UnfinishedStep& step : diagnosis.unfinished) {
    if (step.rank == rank && !step.turned_bad.empty()) return step.step;
  }
  return std::numeric_limits<int64_t>::max();
}

absl::StatusOr<Steps> StepsIn(store::Reader& reader, const store::StoredAttempt& attempt,
                              store::Interval interval) {
  HP_ASSIGN_OR_RETURN(Steps steps, reader.Steps(attempt, interval));
  std::erase_if(steps, [](const store::StoredStep& step) { return step.records == 0; });
  return steps;
}

void Widen(store::Interval& interval, store::Interval other) {
  interval = {std::min(interval.first, other.first), std::max(interval.last, other.last)};
}

// Equal shares of these steps.
std::vector<StepSpan> ShareOut(StepSpan steps, size_t most) {
  const size_t count = std::min(most, steps.size());
  std::vector<StepSpan> shares;
  for (size_t i = 0; i < count; ++i) {
    const size_t first = i * steps.size() / count;
    shares.push_back(steps.subspan(first, ((i + 1) * steps.size() / count) - first));
  }
  return shares;
}

Column ColumnOf(StepSpan steps, int64_t first_harmful, const diagnosis::Diagnosis& diagnosis) {
  Column column{{steps.front().number, steps.back().number}};
  for (const store::StoredStep& step : steps) {
    column.harmful |= step.number >= first_harmful && step.bad_records > 0;
    column.skipped |=
        step.skipped.value_or(std::ranges::binary_search(diagnosis.skipped_steps, step.number));
  }
  return column;
}

class TensorMapper {
 public:
  TensorMapper(store::Reader& reader, const store::StoredAttempt& attempt,
               const diagnosis::Diagnosis& diagnosis, const std::vector<std::vector<int64_t>>& rows)
      : reader_(reader),
        attempt_(attempt),
        first_harmful_(FirstHarmfulStep(diagnosis, attempt.rank)) {
    for (const Record& record : diagnosis.expected)
      expected_[{record.tensor, record.role}] = NonFiniteKinds(record.summary);
    for (size_t row = 0; row < rows.size(); ++row) {
      for (const int64_t id : rows[row]) rows_of_[id].push_back(row);
    }
    for (const auto& [id, of_id] : rows_of_) ids_->push_back(id);
    std::ranges::sort(*ids_);
  }

  absl::Status AddMagnitudes(const std::vector<StepSpan>& shares, Map& map) {
    HP_ASSIGN_OR_RETURN(const std::vector<Sample> samples, ChooseSamples(shares));
    std::vector<store::StepKey> steps;
    steps.reserve(samples.size());
    for (const Sample& sample : samples) steps.push_back({&attempt_, sample.step});
    HP_ASSIGN_OR_RETURN(const auto magnitudes, reader_.Magnitudes(steps, ids_));
    for (size_t i = 0; i < samples.size(); ++i) {
      for (const store::MagnitudeSample& seen : magnitudes[i]) {
        for (const size_t row : rows_of_[seen.tensor_id]) {
          for (Cell& cell : std::span(map.rows[row]).subspan(samples[i].column, samples[i].width)) {
            cell.magnitude = std::max(cell.magnitude, seen.magnitude);
          }
        }
      }
    }
    return absl::OkStatus();
  }

  // One step is read for all that have its pattern.
  absl::Status AddKinds(const std::vector<StepSpan>& shares, Map& map) {
    std::vector<store::StepKey> steps;
    std::unordered_map<int64_t, size_t> read_for;  // By pattern, an index into `steps`.
    std::vector<std::pair<size_t, const store::StoredStep*>> marks;  // With their columns.
    for (size_t column = 0; column < shares.size(); ++column) {
      int64_t budget = kBadRecordBudget / std::ssize(shares);
      std::set<std::pair<int64_t, bool>> seen;
      for (const store::StoredStep* step : MostTellingFirst(shares[column])) {
        if (budget <= 0) break;
        if (!seen.emplace(step->pattern, step->number >= first_harmful_).second) continue;
        budget -= std::min(step->bad_records + kStepCost, cost());
        marks.emplace_back(column, step);
        if (read_for.try_emplace(step->pattern, steps.size()).second) {
          steps.push_back({&attempt_, step->number});
        }
      }
    }
    HP_ASSIGN_OR_RETURN(const auto records, reader_.BadRecordsOfEach(steps, ids_));
    for (const auto& [column, step] : marks) {
      for (const store::BadRecord& bad : records[read_for[step->pattern]]) {
        Mark(bad, step->number, column, map);
      }
    }
    return absl::OkStatus();
  }

 private:
  // A step whose magnitudes stand for some columns.
  struct Sample {
    int64_t step;
    size_t column;
    size_t width;
  };

  int64_t cost() const { return std::ssize(*ids_) + kStepCost; }  // Of reading one step.

  absl::StatusOr<std::vector<Sample>> ChooseSamples(const std::vector<StepSpan>& shares) {
    std::vector<Sample> samples;
    // With many tensors, neighbouring columns share one.
    const size_t stride = 1 + (shares.size() * cost() / kRecordBudget);
    for (size_t column = 0; column < shares.size(); column += stride) {
      const auto fullest =
          std::ranges::max_element(shares[column], {}, &store::StoredStep::records);
      samples.push_back({fullest->number, column, std::min(stride, shares.size() - column)});
    }
    // Those would miss a spike.
    HP_ASSIGN_OR_RETURN(const diagnosis::FindingSteps steps,
                        diagnosis::StepsWithFindings(reader_, attempt_));
    const std::set<int64_t>& found = steps.found;
    int64_t budget = kRecordBudget;
    for (size_t column = 0; column < shares.size() && budget > 0; ++column) {
      const auto step = found.lower_bound(shares[column].front().number);
      if (step == found.end() || *step > shares[column].back().number) continue;
      samples.push_back({*step, column, 1});
      budget -= cost();
    }
    return samples;
  }

  std::vector<const store::StoredStep*> MostTellingFirst(StepSpan steps) const {
    std::vector<const store::StoredStep*> bad;
    for (const store::StoredStep& step : steps) {
      if (step.bad_records > 0) bad.push_back(&step);
    }
    std::ranges::stable_sort(bad, std::greater(), [&](const store::StoredStep* step) {
      const bool changed = step == steps.data() || step->bad_records != (step - 1)->bad_records;
      return std::tuple(step->number == first_harmful_, changed, step->bad_records);
    });
    return bad;
  }

  void Mark(const store::BadRecord& bad, int64_t step, size_t column, Map& map) {
    const auto [usual, is_new] = expected_by_id_.try_emplace(bad.tensor_id);
    if (is_new) usual->second = expected_[{bad.tensor->tensor, bad.tensor->role}];
    const Kinds harmful = step >= first_harmful_ ? bad.kinds & ~usual->second : 0;
    for (const size_t row : rows_of_[bad.tensor_id]) {
      map.rows[row][column].harmful |= harmful;
      map.rows[row][column].expected |= bad.kinds & ~harmful;
    }
  }

  store::Reader& reader_;
  const store::StoredAttempt& attempt_;
  const int64_t first_harmful_;
  std::map<std::pair<std::string, Role>, Kinds> expected_;
  std::unordered_map<int64_t, Kinds> expected_by_id_;
  std::unordered_map<int64_t, std::vector<size_t>> rows_of_;  // By id.
  store::TensorIds ids_{std::in_place};
};

}  // namespace

absl::StatusOr<std::vector<int64_t>> TensorsInOrder(store::Reader& reader,
                                                    const store::StoredAttempt& attempt,
                                                    StepSpan steps,
                                                    const diagnosis::Diagnosis& diagnosis) {
  // One step of each kind, the fullest first; but the failure is read in its own order.
  const int64_t first_harmful = FirstHarmfulStep(diagnosis, attempt.rank);
  std::map<std::tuple<int64_t, std::optional<int64_t>>, int64_t, std::greater<>> kinds;
  for (const store::StoredStep& step : steps) {
    const auto [kind, is_new] = kinds.try_emplace({step.records, step.graph}, step.number);
    if (step.number == first_harmful) kind->second = step.number;
  }
  std::vector<int64_t> chosen;
  for (const auto& [kind, number] : kinds) {
    if (chosen.size() < kMostStepsToOrder || number == first_harmful) chosen.push_back(number);
  }
  if (const auto bad = std::ranges::find(chosen, first_harmful); bad != chosen.end()) {
    std::rotate(chosen.begin(), bad, bad + 1);
  }

  std::vector<store::StepKey> keys;
  keys.reserve(chosen.size());
  for (const int64_t step : chosen) keys.push_back({&attempt, step});
  HP_ASSIGN_OR_RETURN(auto of_steps, reader.Magnitudes(keys, std::nullopt));
  std::vector<int64_t> ids;
  std::unordered_set<int64_t> seen;
  for (std::vector<store::MagnitudeSample>& magnitudes : of_steps) {
    std::ranges::sort(magnitudes, {}, &store::MagnitudeSample::order);
    for (const store::MagnitudeSample& each : magnitudes) {
      if (seen.insert(each.tensor_id).second) ids.push_back(each.tensor_id);
    }
  }
  return ids;
}

absl::StatusOr<Map> MapTensors(store::Reader& reader, const store::StoredAttempt& attempt,
                               const diagnosis::Diagnosis& diagnosis, const Span& span,
                               const std::vector<std::vector<int64_t>>& rows) {
  HP_ASSIGN_OR_RETURN(const Steps steps, StepsIn(reader, attempt, span.steps));
  const std::vector<StepSpan> shares = ShareOut(steps, span.columns);
  Map map;
  const int64_t first_harmful = FirstHarmfulStep(diagnosis, attempt.rank);
  for (const StepSpan share : shares)
    map.columns.push_back(ColumnOf(share, first_harmful, diagnosis));
  map.rows.assign(rows.size(), std::vector<Cell>(shares.size()));
  TensorMapper mapper(reader, attempt, diagnosis, rows);
  HP_RETURN_IF_ERROR(mapper.AddKinds(shares, map));
  HP_RETURN_IF_ERROR(mapper.AddMagnitudes(shares, map));
  return map;
}

absl::StatusOr<Map> MapRanks(store::Reader& reader, store::AttemptSpan attempts,
                             const diagnosis::Diagnosis& diagnosis, const Span& span) {
  HP_ASSIGN_OR_RETURN(const auto wholes,
                      reader.Digests(attempts, span.steps, store::Reader::kOnePart));
  store::Interval steps{span.steps.last, span.steps.first};
  for (const std::vector<store::Digest>& whole : wholes) {
    for (const store::Digest& digest : whole) Widen(steps, digest.numbers);
  }
  const uint64_t range = static_cast<uint64_t>(steps.last) - static_cast<uint64_t>(steps.first);
  const uint64_t width = std::max<uint64_t>(1, (range / span.columns) + 1);
  HP_ASSIGN_OR_RETURN(const auto parts, reader.Digests(attempts, steps, width));

  std::map<uint64_t, size_t> column_of;  // By part.
  for (const std::vector<store::Digest>& of_rank : parts) {
    for (const store::Digest& digest : of_rank) column_of.try_emplace(digest.part);
  }
  Map map;
  for (auto& [part, column] : column_of) {
    column = map.columns.size();
    map.columns.push_back({{steps.last, steps.first}});
  }
  for (size_t i = 0; i < attempts.size(); ++i) {
    const int64_t first_harmful = FirstHarmfulStep(diagnosis, attempts[i].rank);
    std::vector<Cell>& row = map.rows.emplace_back(map.columns.size());
    for (const store::Digest& digest : parts[i]) {
      Column& column = map.columns[column_of[digest.part]];
      Cell& cell = row[column_of[digest.part]];
      Widen(column.steps, digest.numbers);
      if (digest.records > 0) cell.magnitude = digest.worst_share;
      cell.harmful = digest.bad_records > 0 && digest.bad_numbers.last >= first_harmful ? 1 : 0;
      cell.expected = digest.bad_records > 0 && digest.bad_numbers.first < first_harmful ? 1 : 0;
      column.harmful |= cell.harmful != 0;
      const auto skip = std::ranges::lower_bound(diagnosis.skipped_steps, digest.numbers.first);
      column.skipped |=
          digest.skipped || (skip != diagnosis.skipped_steps.end() && *skip <= digest.numbers.last);
    }
  }
  return map;
}

}  // namespace healthpill::web
