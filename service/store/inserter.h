// Puts batches of entries into the store's tables.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "service/store/record.h"
#include "service/store/sqlite.h"

namespace healthpill::store {

struct Item {
  std::shared_ptr<const Attempt> attempt;
  Entry entry;
};

using AttemptCounts = std::map<std::pair<std::string, int64_t>, int64_t>;  // By run and rank.

// For one thread at a time. While it lives, no other process can have one for the same folder.
class Inserter {
 public:
  // Creates the folder and the store if need be.
  static absl::StatusOr<Inserter> Open(const std::filesystem::path& logdir);

  // One transaction: all or nothing.
  absl::Status Insert(std::span<const Item> items);

  absl::StatusOr<AttemptCounts> CountAttempts();

  // Moves what the log holds into the main file, as far as readers allow.
  void Checkpoint();

 private:
  struct RecordRow {
    int64_t attempt_id;
    int64_t tensor_id;
    const Record* record;
  };

  // The largest magnitude of one tensor in one attempt.
  struct Peak {
    double magnitude = 0;
    int64_t step = 0;   // Of its last sighting.
    int64_t steps = 0;  // In which it was not all zero.
  };

  using Lock = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

  Inserter(Lock lock, sqlite::Database database)
      : lock_(std::move(lock)), database_(std::move(database)) {}

  int64_t AttemptId(const Attempt& attempt);
  int64_t TensorId(const std::string& run, const Record& record);

  void AddRecords(std::vector<RecordRow> rows);
  void AddRecordsOfOneStep(std::span<const RecordRow> rows);
  void NoteLeap(const RecordRow& row);
  void Add(int64_t attempt_id, const Step& step);
  void Add(int64_t attempt_id, const Graph& graph);
  void Add(int64_t attempt_id, const Traceback& traceback);
  void Add(int64_t attempt_id, const SourceFile& file);
  void Add(int64_t attempt_id, const Reject& reject);
  void Add(int64_t attempt_id, const Drops& drops);

  Lock lock_;
  sqlite::Database database_;
  absl::flat_hash_map<std::string, int64_t> tensor_ids_;  // A cache, by all of a row's columns.
  std::string tensor_key_;                                // Reused, to spare an allocation.

  absl::flat_hash_map<std::pair<int64_t, int64_t>, Peak> peaks_;  // By attempt id and tensor id.

  std::unordered_map<const Attempt*, int64_t> attempt_ids_;  // Of the batch in hand.
};

}  // namespace healthpill::store
