// Turns what a trainer says of itself into an attempt, and knows it again when it reconnects.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "service/store/reader.h"
#include "service/store/writer.h"

namespace healthpill::v1 {
class Trainer;
}

namespace healthpill::native {

// Checks what a trainer says of itself. The run and the number are left to the caller.
absl::StatusOr<Attempt> ToAttempt(const v1::Trainer& trainer);

// Thread-safe.
class TrainerRegistry {
 public:
  // `run`, unless it is empty, is for trainers that name none.
  static absl::StatusOr<std::unique_ptr<TrainerRegistry>> Create(std::string run,
                                                                 store::Writer& writer);

  absl::StatusOr<std::shared_ptr<const Attempt>> Admit(const v1::Trainer& trainer);

  // Numbers the streams of an admitted attempt.
  int64_t CountConnection(const Attempt& attempt);

  // Whether the end of that stream means that the trainer has gone. It does not if the trainer has
  // opened a later one, nor after Close.
  bool HasLeft(const Attempt& attempt, int64_t connection);

  // The server is about to end all streams.
  void Close();

 private:
  TrainerRegistry(std::string run, store::AttemptSpan stored, store::Writer& writer);

  const std::string run_;
  store::Writer& writer_;

  std::mutex mutex_;
  // Guarded by mutex_. By sender and rank.
  std::map<std::pair<std::string, int64_t>, std::shared_ptr<const Attempt>> known_;
  std::map<const Attempt*, int64_t> connections_;  // Guarded by mutex_.
  bool is_closed_ = false;                         // Guarded by mutex_.
};

}  // namespace healthpill::native
