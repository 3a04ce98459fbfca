// Puts entries into the tables of a store in SQLite.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "service/store/sink.h"
#include "service/store/sqlite/database.h"

namespace healthpill::store::sqlite {

// For one thread at a time.
class Inserter final : public Sink {
 public:
  // Creates the file if need be.
  static absl::StatusOr<std::unique_ptr<Inserter>> Open(const std::filesystem::path& file);

  absl::Status Insert(std::span<const Item> items) override;
  absl::StatusOr<std::unique_ptr<Reader>> OpenOwnReader() const override;

  // Moves what the log holds into the main file, as far as readers allow.
  void Close() override;

  // The parts of Insert, for a caller that keeps only some entries here. The others are to be
  // called from `work`, and leave any error in the database.
  absl::Status Transact(absl::FunctionRef<void(Database&)> work);
  int64_t AttemptId(const Attempt& attempt);
  void Add(int64_t attempt_id, int64_t step, const StepCounts& more);
  void Add(int64_t attempt_id, const Step& step);
  void Add(int64_t attempt_id, const Graph& graph);
  void Add(int64_t attempt_id, const Drops& drops);
  void Add(int64_t attempt_id, const Gap& gap);

 private:
  struct RecordRow {
    int64_t attempt_id;
    int64_t tensor_id;
    const Record* record;
  };

  Inserter(std::filesystem::path file, Database database)
      : file_(std::move(file)), database_(std::move(database)) {}

  int64_t TensorId(const std::string& run, const Record& record);
  void AddRecords(std::vector<RecordRow> rows);
  void AddRecordsOfOneStep(std::span<const RecordRow> rows);
  void Recount(int64_t attempt_id, int64_t step);
  void Add(int64_t attempt_id, const Traceback& traceback);
  void Add(int64_t attempt_id, const SourceFile& file);
  void Add(int64_t attempt_id, const Reject& reject);
  void Add(int64_t attempt_id, const Finding& finding);
  void Add(int64_t attempt_id, const Fact& fact);
  static void Add(int64_t /*attempt_id*/, const Probe& /*only_for_the_rules*/) {}

  const std::filesystem::path file_;
  Database database_;
  int64_t data_version_ = 0;                                 // Changes when an Eraser commits.
  absl::flat_hash_map<std::string, int64_t> tensor_ids_;     // A cache, by all of a row's columns.
  std::string tensor_key_;                                   // Reused, to spare an allocation.
  std::unordered_map<const Attempt*, int64_t> attempt_ids_;  // For the current transaction.
};

}  // namespace healthpill::store::sqlite
