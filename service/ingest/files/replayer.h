// Writes ranks' files into a store, by way of the native stream.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/engine.h"
#include "service/debugger/debugger.h"
#include "service/diagnosis/rules/checker.h"
#include "service/ingest/files/folder.h"
#include "service/ingest/native/trainer_registry.h"
#include "service/model/trainer_facts.h"
#include "service/store/writer.h"

namespace healthpill::files {

// How far a file has been read.
struct Cursor {
  uint64_t offset = 0;
  int64_t time_us = 0;  // Of the last batch.
  TrainerState state = TrainerState::kUnknown;
  std::vector<uint64_t> damage;  // The offsets at which it begins.
};

// Whether a trainer that has not closed is gone: its process has ended on this machine, or it has
// missed many heartbeats.
bool IsGone(const v1::Trainer& trainer, const Cursor& cursor);

// For one thread at a time.
class Replayer {
 public:
  static absl::StatusOr<std::unique_ptr<Replayer>> Open(const store::Location& location);

  // Stores what follows the cursor, and moves that on. `memory` is that of the rules at the cursor,
  // and is empty at first. What is stored already is not stored twice.
  absl::Status Replay(const RankFile& file, Cursor& cursor, std::string& memory);

  // Whether it was the store's fault, and no file's, that a Replay failed.
  bool cannot_write() const { return writer_->losses() > 0; }

  // Fails if not everything has reached the store.
  absl::Status Close();

 private:
  explicit Replayer(const store::Location& location) : checker_(location) {}

  diagnosis::Checker checker_;
  debugger::Debugger debugger_{{}};
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<store::Writer> writer_;
  std::unique_ptr<native::TrainerRegistry> trainers_;
};

}  // namespace healthpill::files
