// The tables in ClickHouse. docs/store.md explains them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "service/store/clickhouse/client.h"
#include "service/store/reader.h"

namespace healthpill::store::clickhouse {

// In the order in which they are filled, so that a reader finds all that a row refers to. An outbox
// holds these numbers.
enum class Table : uint8_t {
  kTensors,
  kRecords,
  kLeaps,
  kNodes,
  kGraphs,
  kTracebacks,
  kSources,
  kRejects,
  kSteps,
  kAttempts
};

inline constexpr size_t kTables = static_cast<size_t>(Table::kAttempts) + 1;

// A collector names each tensor again after this long, in case its run was deleted.
inline constexpr int64_t kTensorsResentAfterUs = 60'000'000;

// With its database, ready for a query.
std::string NameOf(Table table, const Address& address);

// Fails with kNotFound if there is no store. Gives its cluster, which is empty for one server.
absl::StatusOr<std::string> CheckFormat(Client& client);

// Creates what is missing, on every host of the address's cluster.
absl::Status CreateTables(Client& client);

// `attempts` are all those of one run. Returns when their rows are gone.
absl::Status DeleteRun(Client& client, AttemptSpan attempts);

// "1, 2, 3"
std::string IdsOf(AttemptSpan attempts);

// The columns of `records` after its key and tensor, which ReadRecord reads. `leaps` has them too.
inline constexpr std::string_view kRecordColumns =
    "wall_time_us, shape, shard, summary, kinds, total, nans, neg_infs, negatives, zeros, "
    "positives, pos_infs, minimum, maximum, mean, variance";
void AppendRecord(std::string& rows, int64_t attempt_id, int64_t tensor_id, const Record& record);
void ReadRecord(Rows& row, Record& record);

}  // namespace healthpill::store::clickhouse
