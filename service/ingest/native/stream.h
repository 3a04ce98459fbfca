// The protocol of one Collector.Log stream, without the socket.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/native/backend.h"
#include "service/ingest/native/translator.h"
#include "service/model/trainer_facts.h"

namespace healthpill::native {

// For one thread at a time.
class Stream {
 public:
  explicit Stream(Backend backend);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // Returns when the batch is stored. An error ends the stream.
  absl::StatusOr<v1::Acknowledgement> Receive(const v1::Batch& batch);

  // Marks the trainer as stopped, unless it has closed, or has come back by another stream.
  void NoteDisconnection();

 private:
  Translator::Output OutputToBackend();
  void SetState(TrainerState state);
  void NoteRefusal(const Reject& reject);

  const Backend backend_;
  Translator translator_;
  std::shared_ptr<const Attempt> attempt_;
  int64_t connection_ = 0;  // As the registry counts the attempt's streams.
  TrainerState state_ = TrainerState::kUnknown;
  debugger::Plan plan_;  // Only says which values to keep: these trainers never pause.
  int64_t batches_ = 0;
  bool has_warned_ = false;
  v1::Acknowledgement acknowledgement_;
};

}  // namespace healthpill::native
