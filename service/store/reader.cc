#include "service/store/reader.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/status_macros.h"
#include "service/store/schema.h"

namespace healthpill::store {
namespace {

using sqlite::Row;

constexpr size_t kRecordsInABatch = 512;
constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

// Only the counts tell what is known: NULL in a REAL column means NaN.
Summary ReadSummary(Row& row) {
  const std::optional<int64_t> nan = row.OptionalInt();
  const std::optional<int64_t> count = row.OptionalInt();
  if (!nan) return {};
  if (!count) return NanCount{static_cast<uint64_t>(*nan)};
  Pill pill{.count = static_cast<uint64_t>(*count), .nan = static_cast<uint64_t>(*nan)};
  for (uint64_t* field :
       {&pill.neg_inf, &pill.negative, &pill.zero, &pill.positive, &pill.pos_inf}) {
    *field = row.Int();
  }
  for (double* field : {&pill.min, &pill.max, &pill.mean, &pill.variance}) *field = row.Real();
  return pill;
}

std::optional<bool> OptionalFlag(Row& row) {
  const std::optional<int64_t> flag = row.OptionalInt();
  return flag ? std::optional(*flag != 0) : std::nullopt;
}

void SortByOrder(std::vector<Record>& records) {
  std::sort(records.begin(), records.end(),
            [](const Record& a, const Record& b) { return a.order < b.order; });
}

}  // namespace

absl::StatusOr<Reader> Reader::Open(const std::filesystem::path& logdir) {
  HP_ASSIGN_OR_RETURN(sqlite::Database database, OpenForReading(logdir));
  return Reader(std::move(database));
}

absl::StatusOr<std::vector<StoredAttempt>> Reader::Attempts() {
  std::vector<StoredAttempt> attempts;
  database_.ForEach(
      "SELECT run, rank, attempt, sender, named, every, watch, filters_itself, send_every, id, "
      "first_write_us, last_write_us, dropped_steps, dropped_records "
      "FROM attempts ORDER BY run, rank, attempt",
      [&](Row row) {
        const Attempt attempt{row.Text(), row.Int(),  row.Int(),      row.Text(), row.Int() != 0,
                              row.Int(),  row.Text(), row.Int() != 0, row.Int()};
        attempts.push_back({attempt, row.Int(), row.Int(), row.Int(), {row.Int(), row.Int()}});
      });
  return database_.Checked(std::move(attempts));
}

absl::StatusOr<std::vector<StoredStep>> Reader::Steps(const StoredAttempt& attempt, int64_t first) {
  return database_.Checked(StepsBetween(attempt.id, first, kHighest));
}

absl::StatusOr<std::optional<int64_t>> Reader::LastStep(const StoredAttempt& attempt) {
  std::optional<int64_t> last;
  database_.ForEach(
      "SELECT max(step) FROM steps WHERE attempt_id = ?",
      [&](Row row) { last = row.OptionalInt(); }, attempt.id);
  return database_.Checked(last);
}

absl::Status Reader::ForEachStep(const StoredAttempt& attempt, const RecordFilter& filter,
                                 const StepVisitor& visit) {
  const std::vector<StoredStep> steps =
      StepsBetween(attempt.id, filter.step.value_or(filter.steps.first),
                   filter.step.value_or(filter.steps.last));

  const std::vector<std::pair<int64_t, int64_t>> ranges = IdRanges(attempt.run, filter);
  for (auto step = steps.begin(); step != steps.end();) {
    std::vector<std::pair<const StoredStep*, std::vector<Record>>> batch;
    {
      const auto scope = Consistently();
      for (size_t size = 0; step != steps.end() && size < kRecordsInABatch; ++step, ++size) {
        if (filter.only_bad && step->bad_records == 0) continue;
        std::vector<Record>& records = batch.emplace_back(&*step, std::vector<Record>()).second;
        for (const auto& [first, last] : ranges) {
          AppendRecords(attempt.id, step->number, first, last, records);
        }
        size += records.size();
      }
    }
    HP_RETURN_IF_ERROR(database_.TakeStatus());
    for (auto& [read, records] : batch) {
      if (filter.only_bad) {
        std::erase_if(records, [](const Record& record) { return !HasNonFinite(record.summary); });
      }
      SortByOrder(records);
      if (!records.empty()) visit(*read, records);
    }
  }
  return database_.TakeStatus();
}

absl::StatusOr<std::vector<Record>> Reader::Records(const StoredAttempt& attempt, int64_t step) {
  std::vector<Record> records;
  AppendRecords(attempt.id, step, kLowest, kHighest, records);
  SortByOrder(records);
  return database_.Checked(std::move(records));
}

absl::StatusOr<std::vector<BadRecord>> Reader::BadRecords(const StoredAttempt& attempt,
                                                          int64_t step, Interval tensor_ids) {
  static_assert(kNan == 1 && kNegInf == 2 && kPosInf == 4);
  std::vector<BadRecord> records;
  database_.ForEach(
      "SELECT tensor_id, (nan > 0) + 2 * (neg_inf > 0 IS TRUE) + 4 * (pos_inf > 0 IS TRUE) FROM "
      "records INDEXED BY bad_records "
      "WHERE attempt_id = ? AND step = ? AND tensor_id BETWEEN ? AND ? "
      "AND (nan > 0 OR neg_inf > 0 OR pos_inf > 0)",
      [&](Row row) {
        const int64_t id = row.Int();
        records.push_back({id, &TensorById(id), static_cast<Kinds>(row.Int())});
      },
      attempt.id, step, tensor_ids.first, tensor_ids.last);
  return database_.Checked(std::move(records));
}

absl::StatusOr<std::vector<Glance>> Reader::Glances(const StoredAttempt& attempt, int64_t step,
                                                    Interval tensor_ids) {
  std::vector<Glance> glances;
  database_.ForEach(
      "SELECT tensor_id, \"order\", max(-min, max) FROM records "
      "WHERE attempt_id = ? AND step = ? AND tensor_id BETWEEN ? AND ?",
      [&](Row row) {
        Glance& glance = glances.emplace_back(Glance{row.Int(), row.Int()});
        if (const double magnitude = row.Real(); std::isfinite(magnitude))
          glance.magnitude = std::abs(magnitude);
      },
      attempt.id, step, tensor_ids.first, tensor_ids.last);
  return database_.Checked(std::move(glances));
}

absl::StatusOr<std::vector<Leap>> Reader::Leaps(const StoredAttempt& attempt) {
  std::vector<Leap> leaps;
  database_.ForEach(
      "SELECT step, tensor_id, earlier_peak FROM leaps WHERE attempt_id = ? ORDER BY step",
      [&](Row row) {
        const int64_t step = row.Int();
        const int64_t tensor = row.Int();
        std::vector<Record> records;
        AppendRecords(attempt.id, step, tensor, tensor, records);
        const auto largest =
            std::max_element(records.begin(), records.end(), [](const Record& a, const Record& b) {
              return Magnitude(a.summary) < Magnitude(b.summary);
            });
        if (largest != records.end()) leaps.push_back({*largest, row.Real()});
      },
      attempt.id);
  return database_.Checked(std::move(leaps));
}

absl::StatusOr<std::vector<int64_t>> Reader::StepsWithLeaps(const StoredAttempt& attempt) {
  std::vector<int64_t> steps;
  database_.ForEach(
      "SELECT DISTINCT step FROM leaps WHERE attempt_id = ?",
      [&](Row row) { steps.push_back(row.Int()); }, attempt.id);
  return database_.Checked(std::move(steps));
}

absl::StatusOr<std::vector<Record>> Reader::Tensors(const std::string& run) {
  std::vector<Record> tensors;
  database_.ForEach(
      "SELECT id FROM tensors WHERE run = ?",
      [&](Row row) { tensors.push_back(TensorById(row.Int())); }, run);
  return database_.Checked(std::move(tensors));
}

absl::StatusOr<std::vector<Graph>> Reader::Graphs(const StoredAttempt& attempt, int64_t first) {
  std::vector<Graph> graphs;
  database_.ForEach(
      "SELECT graph, signature, is_outline FROM graphs WHERE attempt_id = ? AND graph >= ? ORDER "
      "BY graph",
      [&](Row row) { graphs.push_back({row.Int(), row.Text(), {}, row.Int() != 0}); }, attempt.id,
      first);
  for (Graph& graph : graphs) {
    database_.ForEach(
        "SELECT name, op, inputs, watched, gates, through FROM nodes WHERE attempt_id = ? AND "
        "graph = ?",
        [&](Row row) {
          graph.nodes.push_back({row.Text(), row.Text(), DecodeNames(row.Text()), row.Int() != 0,
                                 DecodeNames(row.Text()), DecodeNames(row.Text())});
        },
        attempt.id, graph.number);
  }
  return database_.Checked(std::move(graphs));
}

absl::StatusOr<std::vector<Frame>> Reader::Frames(const StoredAttempt& attempt,
                                                  const std::string& node) {
  std::vector<Frame> frames;
  database_.ForEach(
      "SELECT frames FROM tracebacks WHERE attempt_id = ? AND node = ?",
      [&](Row row) { frames = DecodeFrames(row.Text()); }, attempt.id, node);
  return database_.Checked(std::move(frames));
}

absl::StatusOr<std::optional<std::string>> Reader::Source(const StoredAttempt& attempt,
                                                          const std::string& path) {
  std::optional<std::string> text;
  database_.ForEach(
      "SELECT text FROM sources WHERE attempt_id = ? AND path = ?",
      [&](Row row) { text = row.Text(); }, attempt.id, path);
  return database_.Checked(std::move(text));
}

absl::StatusOr<std::vector<RejectGroup>> Reader::Rejects(const StoredAttempt& attempt) {
  std::vector<RejectGroup> groups;
  database_.ForEach(
      "SELECT min(step), tensor, reason, count(*) FROM rejects WHERE attempt_id = ? GROUP BY "
      "tensor, reason ORDER BY min(rowid)",
      [&](Row row) { groups.push_back({{row.OptionalInt(), row.Text(), row.Text()}, row.Int()}); },
      attempt.id);
  return database_.Checked(std::move(groups));
}

std::vector<StoredStep> Reader::StepsBetween(int64_t attempt_id, int64_t first, int64_t last) {
  std::vector<StoredStep> steps;
  database_.ForEach(
      "SELECT step, iteration, global_step, graph, ended, skipped, filtered, records, bad_records "
      "FROM steps "
      "WHERE attempt_id = ? AND step BETWEEN ? AND ? ORDER BY step",
      [&](Row row) {
        steps.push_back({{row.Int(), row.Int(), row.OptionalInt(), row.OptionalInt(),
                          row.Int() != 0, OptionalFlag(row), row.Int() != 0},
                         row.Int(),
                         row.Int()});
      },
      attempt_id, first, last);
  return steps;
}

// Runs of consecutive ids that match. Each costs one seek a step.
std::vector<std::pair<int64_t, int64_t>> Reader::IdRanges(const std::string& run,
                                                          const RecordFilter& filter) {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  bool in_range = false;
  database_.ForEach(
      "SELECT id, name, role FROM tensors WHERE run = ? ORDER BY id",
      [&](Row row) {
        const int64_t id = row.Int();
        const bool matches =
            filter.tensor.Matches(row.Text()) && (!filter.role || row.Text() == Name(*filter.role));
        if (matches && !in_range) ranges.emplace_back(id, id);
        if (matches) ranges.back().second = id;
        in_range = matches;
      },
      run);
  return ranges;
}

void Reader::AppendRecords(int64_t attempt_id, int64_t step, int64_t first_tensor,
                           int64_t last_tensor, std::vector<Record>& records) {
  database_.ForEach(
      "SELECT tensor_id, \"order\", wall_time_us, shape, nan, count, neg_inf, negative, zero, "
      "positive, pos_inf, min, max, mean, variance "
      "FROM records WHERE attempt_id = ? AND step = ? AND tensor_id BETWEEN ? AND ?",
      [&](Row row) {
        Record& record = records.emplace_back(TensorById(row.Int()));
        record.step = step;
        record.order = row.Int();
        record.wall_time_us = row.Int();
        if (const auto shape = row.OptionalText()) record.shape = DecodeShape(*shape);
        record.summary = ReadSummary(row);
      },
      attempt_id, step, first_tensor, last_tensor);
}

const Record& Reader::TensorById(int64_t id) {
  const auto [entry, is_new] = tensors_.try_emplace(id);
  Record& tensor = entry->second;
  if (is_new) {
    database_.ForEach(
        "SELECT name, device, role, dtype, shard FROM tensors WHERE id = ?",
        [&](Row row) {
          tensor.tensor = row.Text();
          tensor.device = row.Text();
          tensor.role = ParseRole(row.Text()).value_or(Role::kOther);
          tensor.dtype = ParseDType(row.Text());
          tensor.shard = DecodeShard(row.Text());
        },
        id);
  }
  return tensor;
}

}  // namespace healthpill::store
