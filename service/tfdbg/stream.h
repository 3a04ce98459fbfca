// The protocol of one SendEvents stream, with no socket in sight.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "kernels/engine.h"
#include "kernels/slice_reader.h"
#include "service/store/writer.h"
#include "service/tfdbg/event.h"
#include "service/tfdbg/graph.h"
#include "service/tfdbg/metadata.h"
#include "service/tfdbg/roster.h"
#include "service/tfdbg/tensor.h"

namespace healthpill::tfdbg {

// What all streams share.
struct Backend {
  Engine& engine;
  store::Writer& writer;
  Roster& roster;
};

// No input fails a stream, since that would fail the trainer's step: what cannot be used is stored
// as a Reject. For one thread at a time.
class Stream {
 public:
  Stream(Backend backend, Sender sender);

  // Returns a serialized EventReply exactly when the client waits for one. The message is not
  // needed afterwards.
  std::optional<std::string> Receive(SliceReader message);

  // Ends the stream, however it came to an end. Calls `stored`, on any thread, once all its records
  // are committed. The stream may be destroyed from then on.
  void Close(std::function<void()> stored);

 private:
  class Ending;
  class OpenStep;

  // A tensor of which more chunks are due.
  struct Unfinished {
    std::string node_name;
    std::string device;
    double wall_time_us;
    int64_t chunks;
    int64_t chunks_seen = 0;
    std::optional<IncomingTensor> tensor;  // Nothing if it is unwanted or was refused.
  };

  std::optional<std::string> ReceiveGraphChunk(const Event& event);
  std::string ReceiveMetadata(const Event& event);
  void ReceiveTensorChunk(const Event& event);
  absl::StatusOr<ChunkMetadata> ChunkMetadataOf(const Event& event);
  Unfinished BeginTensor(const Event& event, const ChunkMetadata& metadata);
  void AddChunk(Unfinished& unfinished, const Event& event);
  void FinishTensor(IncomingTensor tensor);

  void BeginStep(Step step, const std::string& signature);
  void EndStep();
  std::string SetGates();
  bool IsSampled() const { return step_.iteration % backend_.roster.options().every == 0; }
  bool IsStepScalar(IncomingTensor& tensor) const;
  bool IsWanted(const std::string& tensor) const;

  void Refuse(std::string tensor, const absl::Status& reason);
  void WarnOnce(const std::string& warning);

  const Backend backend_;
  Sender sender_;
  std::shared_ptr<Ending> ending_;

  Trainer* trainer_ = nullptr;  // From the first step on.
  std::shared_ptr<const KnownGraph> graph_;
  Step step_;
  std::shared_ptr<OpenStep> open_step_;  // Null unless the step is sampled.
  int64_t earlier_steps_end_ = 0;        // The trainer's last step before this stream.
  int64_t next_order_ = 0;
  int64_t records_ = 0;  // Of all steps.
  int64_t chunks_in_step_ = 0;

  // Without a Session's metadata, a scalar named "step" marks the steps, or else a repeated name.
  enum class StepSource { kRepeatedName, kStepScalar, kMetadata };
  StepSource step_source_ = StepSource::kRepeatedName;
  std::unordered_set<std::string> names_in_step_;

  IncomingGraph incoming_graph_;
  std::list<Unfinished> unfinished_;
  std::unordered_map<std::string, ChunkMetadata> chunk_metadata_;  // A cache, by its JSON.
  std::vector<Reject> early_rejects_;  // From before the first step, which tells whose they are.
};

}  // namespace healthpill::tfdbg
