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

#include "absl/status/statusor.h"
#include "service/store/record.h"
#include "service/store/sqlite.h"

namespace healthpill::store {

struct Item {
  std::shared_ptr<const Attempt> attempt;
  Entry entry;
};

// For one thread at a time. While it lives, no other process can have one for the same folder.
class Inserter {
 public:
  // Creates the folder and the store if need be.
  static absl::StatusOr<Inserter> Open(const std::filesystem::path& logdir);

  // One transaction: all or nothing.
  absl::Status Insert(std::span<const Item> items);

 private:
  struct StepTotals {
    int64_t records = 0;
    int64_t bad_records = 0;
  };

  using Lock = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

  Inserter(Lock lock, sqlite::Database database)
      : lock_(std::move(lock)), database_(std::move(database)) {}

  int64_t AttemptId(const Attempt& attempt);
  int64_t TensorId(const std::string& run, const Record& record);

  void Add(int64_t attempt_id, const std::string& run, const Record& record);
  void Add(int64_t attempt_id, const Step& step);
  void Add(int64_t attempt_id, const Graph& graph);
  void Add(int64_t attempt_id, const Traceback& traceback);
  void Add(int64_t attempt_id, const SourceFile& file);
  void Add(int64_t attempt_id, const Reject& reject);

  Lock lock_;
  sqlite::Database database_;
  std::unordered_map<std::string, int64_t> tensor_ids_;  // A cache, by all of a row's columns.
  std::string tensor_key_;                               // Reused, to spare an allocation.

  // Of the batch in hand.
  std::unordered_map<const Attempt*, int64_t> attempt_ids_;
  std::map<std::pair<int64_t, int64_t>, StepTotals> step_totals_;  // By attempt id and step.
};

}  // namespace healthpill::store
