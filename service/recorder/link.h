// Stands between the outbox and a sender, which pulls batches and says when they are stored.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "service/model/cause.h"
#include "service/recorder/finding_log.h"
#include "service/recorder/mailbox.h"
#include "service/recorder/outbox.h"
#include "service/recorder/outline.h"
#include "service/recorder/threads.h"
#include "service/recorder/trainer.h"

namespace healthpill::recorder {

// What a sender takes at once. Joined, these are one batch.
struct Shipment {
  std::string notes;  // Encoded, as is the status.
  Parts parts;
  std::string status;

  std::string Encode() const;
};

// What a trainer must be able to say even if its shipments cannot be stored.
struct LastWord {
  Drops drops;
  bool is_closing = false;
  std::optional<ToldFailure> failure;
};

// Thread-safe. The sender is the thread of a rank's file, or Python's thread that speaks gRPC. It
// may hang in a write, and so outlive the recorder.
class Link {
 public:
  // Trouble goes to the mailbox.
  Link(const Trainer& trainer, bool keeps_summaries, std::shared_ptr<Mailbox> mailbox);

  // For the recorder.

  // Nodes are added to it, and go out with the next batch. Notes are added by Tell.
  Outline& outline() { return outline_; }
  void Tell(std::string note);

  void TellFailure(ToldFailure failure);

  // Returns the findings that the verdict confirms.
  std::vector<Finding> Put(const std::shared_ptr<Part>& part, const Verdict& verdict);
  std::vector<Finding> findings() const;
  void NoteStall();
  void ReleaseHeldSteps(bool and_later_ones);
  int64_t alarms() const;
  int64_t dropped_rows() const;

  // Waits briefly until the parts that have raised an alarm are out of the process, but not for a
  // sender that is known to be down. `step` is the trainer's.
  void AwaitAlarms(int64_t step);

  // Whether everything was stored in time.
  bool Flush(Seconds timeout);

  // The same, when nothing more will be put. The last batch then says so.
  bool Finish(Seconds timeout);

  // Counts what is not stored yet as dropped, and ends the sender.
  void Stop();

  // For the sender.

  // The batch that begins a stream.
  const std::string& introduction() const { return introduction_; }

  // The other end may have forgotten all nodes, notes and findings, so they are sent again.
  void NoteConnected();

  // Nothing once the link is stopped. After `heartbeat` with nothing to send, a shipment is
  // due anyway.
  std::optional<Shipment> AwaitShipment(std::optional<Seconds> heartbeat = {});

  // The last shipment would now outlive the process. Until then, what it had is sent again.
  void Acknowledge();

  // For trouble that is over.
  void NoteTrouble(std::string trouble) { mailbox_->PostTrouble(std::move(trouble)); }

  // Reports the trouble and pauses. Returns whether to connect again.
  bool NoteFailure(std::string trouble, Seconds pause);

  // It is closing if the link is stopped, and no shipment that said so was stored.
  LastWord last_word() const;

 private:
  // How much of all that there is to say has been said.
  struct Progress {
    size_t nodes = 0;
    size_t notes = 0;
    int64_t dropped_rows = 0;
    bool has_closed = false;
  };

  // All of these need mutex_.
  bool HasParts() const;
  bool IsIdle() const;
  bool HasWork() const;
  bool IsUrgent() const;
  template <class Change>
  void ChangeOutbox(Change change);
  template <class Condition>
  bool HurryUntil(std::unique_lock<std::mutex>& lock, Seconds timeout, Condition condition);

  static constexpr Seconds kPatience{1};  // For which one failure's pills may keep the trainer.

  const std::string introduction_;
  const std::shared_ptr<Mailbox> mailbox_;
  Outline outline_;

  mutable std::mutex mutex_;               // Guards all below.
  std::condition_variable sender_called_;  // There is work, or it has become urgent.
  std::condition_variable sender_answered_;
  Outbox outbox_;
  FindingLog findings_;
  std::optional<ToldFailure> failure_;
  bool is_failure_new_ = false;
  bool are_findings_in_flight_ = false;
  Parts unacknowledged_;
  bool are_parts_in_flight_ = false;
  Progress in_flight_;
  Progress stored_;
  int waiters_ = 0;
  int64_t taken_alarms_ = 0;  // The outbox's count, when the sender last emptied it.
  int64_t awaited_alarms_ = 0;
  std::optional<int64_t> awaited_step_;
  Seconds patience_ = kPatience;
  bool is_down_ = false;
  bool is_closing_ = false;
  bool is_stopped_ = false;
};

}  // namespace healthpill::recorder
