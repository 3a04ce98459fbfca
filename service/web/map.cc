#include "service/web/map.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "kernels/status_macros.h"

namespace healthpill::web {
namespace {

using Steps = std::vector<store::StoredStep>;
using StepSpan = std::span<const store::StoredStep>;

// For one map, of all records and of the index of bad ones. Each is some 50 ms of work.
constexpr int64_t kRecordBudget = 150'000;
constexpr int64_t kBadRecordBudget = 200'000;
constexpr int64_t kSeekCost = 8;  // In records.
constexpr size_t kMostStepsToOrder = 16;

// From which on a rank's new kinds of value are part of the failure.
int64_t FirstHarmfulStep(const analysis::Diagnosis& diagnosis, int64_t rank) {
  const auto spread = std::ranges::find(diagnosis.spread, rank, &analysis::Spread::rank);
  if (spread != diagnosis.spread.end()) return spread->step;
  for (const analysis::UnfinishedStep& step : diagnosis.unfinished) {
    if (step.rank == rank && !step.turned_bad.empty()) return step.step;
  }
  return std::numeric_limits<int64_t>::max();
}

absl::StatusOr<Steps> StepsIn(store::Reader& reader, const store::StoredAttempt& attempt,
                              store::Interval interval) {
  HP_ASSIGN_OR_RETURN(Steps steps, reader.Steps(attempt, interval.first));
  std::erase_if(steps, [&](const store::StoredStep& step) {
    return step.number > interval.last || step.records == 0;
  });
  return steps;
}

// Equal shares of these steps.
std::vector<Column> ColumnsOf(const std::vector<int64_t>& numbers, size_t most) {
  const size_t count = std::min(most, numbers.size());
  std::vector<Column> columns;
  for (size_t i = 0; i < count; ++i) {
    columns.push_back(
        {{numbers[i * numbers.size() / count], numbers[(i + 1) * numbers.size() / count - 1]}});
  }
  return columns;
}

// Also marks the column with what they show.
StepSpan StepsOfColumn(const Steps& steps, int64_t first_harmful,
                       const analysis::Diagnosis& diagnosis, Column& column) {
  const StepSpan own(std::ranges::lower_bound(steps, column.steps.first, {}, &Step::number),
                     std::ranges::upper_bound(steps, column.steps.last, {}, &Step::number));
  for (const store::StoredStep& step : own) {
    column.harmful |= step.number >= first_harmful && step.bad_records > 0;
    column.skipped |=
        step.skipped.value_or(std::ranges::binary_search(diagnosis.skipped_steps, step.number));
  }
  return own;
}

class TensorMapper {
 public:
  TensorMapper(store::Reader& reader, const store::StoredAttempt& attempt,
               const analysis::Diagnosis& diagnosis, const std::vector<std::vector<int64_t>>& rows)
      : reader_(reader),
        attempt_(attempt),
        first_harmful_(FirstHarmfulStep(diagnosis, attempt.rank)) {
    for (const Record& record : diagnosis.expected)
      expected_[{record.tensor, record.role}] = NonFiniteKinds(record.summary);
    std::set<int64_t> ids;
    for (size_t row = 0; row < rows.size(); ++row) {
      for (const int64_t id : rows[row]) rows_of_[id].push_back(row);
      ids.insert(rows[row].begin(), rows[row].end());
    }
    for (const int64_t id : ids) {
      if (id < 0) continue;
      if (ranges_.empty() || id - ranges_.back().last > kSeekCost) {
        ranges_.push_back({id, id});
        cost_ += kSeekCost;
      }
      cost_ += id - std::exchange(ranges_.back().last, id);
    }
  }

  int64_t first_harmful() const { return first_harmful_; }
  int64_t cost() const { return cost_; }  // Of one step's magnitudes.

  absl::Status AddMagnitudes(int64_t step, size_t first_column, size_t end_column, Map& map) {
    for (const store::Interval& range : ranges_) {
      HP_ASSIGN_OR_RETURN(const std::vector<store::Glance> glances,
                          reader_.Glances(attempt_, step, range));
      for (const store::Glance& glance : glances) {
        for (const size_t row : rows_of_[glance.tensor_id]) {
          for (Cell& cell :
               std::span(map.rows[row]).subspan(first_column, end_column - first_column)) {
            cell.magnitude = std::max(cell.magnitude, glance.magnitude);
          }
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddKinds(StepSpan steps, size_t column, Map& map) {
    int64_t budget = kBadRecordBudget / std::ssize(map.columns);
    for (const store::StoredStep* step : MostTellingFirst(steps)) {
      if (budget <= 0) break;
      for (const store::Interval& range : ranges_) {
        HP_ASSIGN_OR_RETURN(const std::vector<store::BadRecord> records,
                            reader_.BadRecords(attempt_, step->number, range));
        budget -= std::ssize(records) + kSeekCost;
        for (const store::BadRecord& bad : records) Mark(bad, step->number, column, map);
      }
    }
    return absl::OkStatus();
  }

 private:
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
  std::vector<store::Interval> ranges_;                       // That cover the ids.
  int64_t cost_ = 1;
};

}  // namespace

absl::StatusOr<std::vector<int64_t>> TensorsInOrder(store::Reader& reader,
                                                    const store::StoredAttempt& attempt,
                                                    StepSpan steps,
                                                    const analysis::Diagnosis& diagnosis) {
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

  std::vector<int64_t> ids;
  std::unordered_set<int64_t> seen;
  for (const int64_t step : chosen) {
    HP_ASSIGN_OR_RETURN(std::vector<store::Glance> glances, reader.Glances(attempt, step));
    std::ranges::sort(glances, {}, &store::Glance::order);
    for (const store::Glance& glance : glances) {
      if (seen.insert(glance.tensor_id).second) ids.push_back(glance.tensor_id);
    }
  }
  return ids;
}

absl::StatusOr<Map> MapTensors(store::Reader& reader, const store::StoredAttempt& attempt,
                               const analysis::Diagnosis& diagnosis, const Span& span,
                               const std::vector<std::vector<int64_t>>& rows) {
  HP_ASSIGN_OR_RETURN(const Steps steps, StepsIn(reader, attempt, span.steps));
  std::vector<int64_t> numbers;
  std::ranges::transform(steps, std::back_inserter(numbers), &Step::number);
  Map map{ColumnsOf(numbers, span.columns)};
  const size_t columns = map.columns.size();
  map.rows.assign(rows.size(), std::vector<Cell>(columns));

  TensorMapper mapper(reader, attempt, diagnosis, rows);
  // With many tensors, neighbouring columns share a sample.
  const size_t stride = 1 + columns * mapper.cost() / kRecordBudget;
  for (size_t column = 0; column < columns; ++column) {
    const StepSpan own =
        StepsOfColumn(steps, mapper.first_harmful(), diagnosis, map.columns[column]);
    HP_RETURN_IF_ERROR(mapper.AddKinds(own, column, map));
    if (column % stride != 0) continue;
    const int64_t fullest = std::ranges::max_element(own, {}, &store::StoredStep::records)->number;
    HP_RETURN_IF_ERROR(
        mapper.AddMagnitudes(fullest, column, std::min(column + stride, columns), map));
  }

  // A sample would miss a spike.
  HP_ASSIGN_OR_RETURN(const std::vector<int64_t> leaps, reader.StepsWithLeaps(attempt));
  std::set<size_t> refined;
  for (const int64_t step : leaps) {
    const size_t column =
        std::ranges::lower_bound(map.columns, step, {},
                                 [](const Column& each) { return each.steps.last; }) -
        map.columns.begin();
    if (column == columns || step < map.columns[column].steps.first ||
        !refined.insert(column).second)
      continue;
    HP_RETURN_IF_ERROR(mapper.AddMagnitudes(step, column, column + 1, map));
    if (std::ssize(refined) * mapper.cost() > kRecordBudget) break;
  }
  return map;
}

absl::StatusOr<Map> MapRanks(store::Reader& reader,
                             const std::vector<store::StoredAttempt>& attempts,
                             const analysis::Diagnosis& diagnosis, const Span& span) {
  std::set<int64_t> numbers;
  for (const store::StoredAttempt& attempt : attempts) {
    HP_ASSIGN_OR_RETURN(const Steps steps, StepsIn(reader, attempt, span.steps));
    for (const Step& step : steps) numbers.insert(step.number);
  }
  Map map{ColumnsOf({numbers.begin(), numbers.end()}, span.columns)};
  for (const store::StoredAttempt& attempt : attempts) {
    HP_ASSIGN_OR_RETURN(const Steps steps, StepsIn(reader, attempt, span.steps));
    const int64_t first_harmful = FirstHarmfulStep(diagnosis, attempt.rank);
    std::vector<Cell>& row = map.rows.emplace_back();
    for (Column& column : map.columns) {
      Cell& cell = row.emplace_back();
      for (const store::StoredStep& step : StepsOfColumn(steps, first_harmful, diagnosis, column)) {
        const double share =
            static_cast<double>(step.bad_records) / static_cast<double>(step.records);
        cell.magnitude = std::max(cell.magnitude.value_or(0), share);
        if (share > 0) (step.number >= first_harmful ? cell.harmful : cell.expected) = 1;
      }
    }
  }
  return map;
}

}  // namespace healthpill::web
