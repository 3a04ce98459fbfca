#include "service/ingest/native/stream.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "kernels/status_macros.h"

namespace healthpill::native {

Stream::Stream(Backend backend)
    : backend_(std::move(backend)), translator_(backend_.engine, OutputToBackend()) {}

absl::StatusOr<v1::Acknowledgement> Stream::Receive(const v1::Batch& batch) {
  if (!attempt_) {
    if (!batch.has_trainer()) {
      return absl::InvalidArgumentError("a stream's first batch must have a `trainer`");
    }
    HP_ASSIGN_OR_RETURN(attempt_, backend_.trainers.Admit(batch.trainer()));
    connection_ = backend_.trainers.CountConnection(*attempt_);
  }
  const int64_t losses = backend_.writer.losses();
  if (batches_++ == 0) SetState(TrainerState::kRunning);
  acknowledgement_.clear_refusals();
  plan_ = backend_.debugger.PlanFor(attempt_->rank);
  translator_.Translate(batch);
  if (batch.closing()) SetState(TrainerState::kClosed);
  backend_.writer.CommitAndWait();
  if (backend_.writer.losses() != losses) {
    state_ = TrainerState::kUnknown;  // It is we who end the stream.
    return absl::UnavailableError("the store cannot write; the server's log says why");
  }
  if (!translator_.awaits_data()) acknowledgement_.set_stored_batches(batches_);
  return acknowledgement_;
}

void Stream::NoteDisconnection() {
  if (state_ == TrainerState::kRunning && backend_.trainers.HasLeft(*attempt_, connection_)) {
    SetState(TrainerState::kStopped);
  }
}

Translator::Output Stream::OutputToBackend() {
  const auto write = [this](Entry entry) {
    if (const auto* reject = std::get_if<Reject>(&entry)) NoteRefusal(*reject);
    backend_.writer.Write(attempt_, std::move(entry));
  };
  const auto reserve_value = [this](const std::string& tensor, uint64_t bytes) {
    return plan_.Keeps(tensor) ? backend_.debugger.values().Reserve(tensor, bytes) : nullptr;
  };
  const auto keep_value = [this](const Record& record, const Translator::Value& value) {
    backend_.debugger.values().Keep(attempt_, record, value, /*asked=*/true);
  };
  return {write, reserve_value, keep_value};
}

void Stream::SetState(TrainerState state) {
  state_ = state;
  backend_.writer.Write(attempt_, ToFact(state));
}

void Stream::NoteRefusal(const Reject& reject) {
  if (!std::exchange(has_warned_, true)) {
    spdlog::warn(
        "run {:?}, rank {}: {:?} gets no pill: {:?} (any more are left to `healthpill runs`)",
        attempt_->run, attempt_->rank, reject.tensor, reject.reason);
  }
  if (acknowledgement_.refusals_size() < kMaxRefusalsListed) {
    v1::Refusal& refusal = *acknowledgement_.add_refusals();
    refusal.set_step(reject.step.value_or(0));
    refusal.set_tensor(reject.tensor);
    refusal.set_reason(reject.reason);
  }
}

}  // namespace healthpill::native
