// Removes things from a store in SQLite, whether or not a server is writing to it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "service/store/reader.h"
#include "service/store/sqlite/database.h"

namespace healthpill::store::sqlite {

// An eraser works in short transactions, with pauses between them in which the server can write.
// The file shrinks as it goes. For one thread at a time.
class Eraser {
 public:
  static absl::StatusOr<Eraser> Open(const std::filesystem::path& logdir);

  // The size of the main file, once its log has been moved into it.
  absl::StatusOr<int64_t> Bytes();

  // Removes these steps' records, and counts them as thinned.
  absl::Status Thin(const StoredAttempt& attempt, std::span<const StoredStep> steps);

  // Roughly the least that the tensors' names take.
  absl::StatusOr<int64_t> BytesOfNames();

  // Removes the names that no record has any more. It reads every record.
  absl::Status EraseUnusedNames();

  // If this is cut short, what is left is marked as partly deleted.
  absl::Status EraseRun(AttemptSpan attempts, Reader& reader);

 private:
  explicit Eraser(Database database) : database_(std::move(database)) {}

  void EraseName(int64_t id);
  absl::Status TakeTurn(absl::FunctionRef<void()> work);

  Database database_;
};

}  // namespace healthpill::store::sqlite
