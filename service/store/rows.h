// The rows that both kinds of store lay out alike. `Row` is either kind's, read from left to right.
#pragma once

#include <string_view>

#include "service/store/columns.h"
#include "service/store/reader.h"

namespace healthpill::store {

inline constexpr std::string_view kAttemptColumns =
    "run, rank, attempt, sender, named, every, watch, filters_itself, send_every, id, "
    "first_write_us, last_write_us, dropped_steps, dropped_records, gap_records, gap_first_step, "
    "gap_last_step, gap_cause, thinned_steps";

template <class Row>
StoredAttempt ReadAttempt(Row& row) {
  return {{row.Text(), row.Int(), row.Int(), row.Text(), row.Flag(), row.Int(), row.Text(),
           row.Flag(), row.Int()},
          row.Int(),
          row.Int(),
          row.Int(),
          {row.Int(), row.Int()},
          {row.Int(), row.Int(), row.Int(), row.Text()},
          row.Int()};
}

inline constexpr std::string_view kStepColumns =
    "step, iteration, global_step, graph, ended, skipped, filtered, records, bad_records, pattern";

// The column `filtered`.
inline uint8_t FilteredColumn(const Step& step) {
  return step.is_summary ? 2 : step.filtered ? 1 : 0;
}

template <class Row>
StoredStep ReadStep(Row& row) {
  Step step{row.Int(),         row.Int(),  row.OptionalInt(),
            row.OptionalInt(), row.Flag(), row.OptionalFlag()};
  const uint8_t filtered = row.Byte();
  step.filtered = filtered > 0;
  step.is_summary = filtered > 1;
  return {step, {row.Int(), row.Int(), row.Int()}};
}

inline constexpr std::string_view kNodeColumns = "name, op, inputs, watched, gates, through";

template <class Row>
Node ReadNode(Row& row) {
  return {row.Text(),
          row.Text(),
          DecodeNames(row.Text()),
          row.Flag(),
          DecodeNames(row.Text()),
          DecodeNames(row.Text())};
}

// `ordinal` is the finding's order.
inline constexpr std::string_view kFindingColumns =
    "kind, tensor, role, found_step, ordinal, first_step, last_step, is_confirmed, evidence";

template <class Row>
Finding ReadFinding(Row& row) {
  return {row.Text(),        row.Text(), ParseRole(row.Text()).value_or(Role::kOther),
          row.Int(),         row.Int(),  row.Int(),
          row.OptionalInt(), row.Flag(), row.Text()};
}

// Name, device, role and dtype.
template <class Row>
void ReadTensor(Row& row, Record& tensor) {
  tensor.tensor = row.Text();
  tensor.device = row.Text();
  tensor.role = ParseRole(row.Text()).value_or(Role::kOther);
  tensor.dtype = ParseDType(row.Text());
}

}  // namespace healthpill::store
