#include "service/cli/columns.h"

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "service/model/json.h"

namespace healthpill::cli {
namespace {

constexpr int64_t kNull = INT64_MIN;

// In the order of the fields in _reading.py.
struct NumericRow {
  int64_t label;
  int64_t rank;
  int64_t attempt;
  int64_t step;
  int64_t order;
  int64_t iteration;
  int64_t global_step;
  int64_t skipped;
  int64_t shard;
  std::array<int64_t, 7> counts;
  double wall_time;
  std::array<double, 6> values;
};

void SetSummary(const Summary& summary, NumericRow& row) {
  row.counts.fill(kNull);
  row.values.fill(NAN);
  if (const auto* only = std::get_if<NanCount>(&summary))
    row.counts[1] = static_cast<int64_t>(only->nan);
  const auto* pill = std::get_if<Pill>(&summary);
  if (pill == nullptr) return;
  std::ranges::copy(std::array{pill->count, pill->nan, pill->neg_inf, pill->negative, pill->zero,
                               pill->positive, pill->pos_inf},
                    row.counts.begin());
  const bool has_values = pill->finite() > 0;
  row.values = {pill->min,
                pill->max,
                pill->mean,
                pill->variance,
                has_values ? Norm(*pill) : NAN,
                has_values ? Rms(*pill) : NAN};
}

void WriteBytes(std::ostream& out, const auto& value) {
  out.write(static_cast<const char*>(static_cast<const void*>(&value)), sizeof value);
}

}  // namespace

void ColumnWriter::Write(const Attempt& attempt, const Step& step,
                         const std::vector<Record>& records) {
  for (const Record& record : records) {
    NumericRow row{LabelOf(attempt, record),
                   attempt.rank,
                   attempt.number,
                   record.step,
                   record.order,
                   step.iteration,
                   step.global_step.value_or(kNull),
                   step.skipped ? int64_t{*step.skipped} : kNull,
                   record.shard ? record.shard->index : kNull};
    row.wall_time = static_cast<double>(record.wall_time_us) / 1e6;
    SetSummary(record.summary, row);
    WriteBytes(out_, row);
  }
}

void ColumnWriter::Finish() {
  const std::string list = "[" + labels_ + "]";
  out_ << list;
  WriteBytes(out_, uint64_t{list.size()});
}

int64_t ColumnWriter::LabelOf(const Attempt& attempt, const Record& record) {
  const auto [entry, is_new] =
      indices_.try_emplace({attempt.run, record.device, record.tensor, record.role,
                            record.dtype ? static_cast<int>(*record.dtype) : -1,
                            record.shape.has_value(), record.shape.value_or(Shape())},
                           indices_.size());
  if (is_new) labels_ += (labels_.empty() ? "" : ",") + Dump(ToJson(attempt, {}, record));
  return entry->second;
}

}  // namespace healthpill::cli
