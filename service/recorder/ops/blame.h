// Finds the op that made a value non-finite: the first with a bad result and no bad operand. An
// infinity that the program gave as a number is a mask, until an op makes something worse of it.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "service/recorder/cause.h"
#include "service/recorder/ops/computation.h"

namespace healthpill::recorder {

// A value, with what was read of it.
struct Result : Computation {
  // What is known of a value that no op in the graph computed.
  enum class Source : uint8_t {
    kUnknown,
    kRecorded,        // If it is bad, a record tells of that, and no op that takes it is to blame.
    kRecordedBefore,  // Also if it could not be read: it was bad only if an earlier record is.
  };

  // Indices of earlier results. Nothing if they were never seen, or belong to an earlier graph.
  std::optional<absl::InlinedVector<uint32_t, 4>> operands;
  std::shared_ptr<const Reading> reading;  // Null if it was overwritten or freed.
  Source source = Source::kUnknown;

  static Result OfNumber(double number);

  Operand AsOperand() const;
};

// Results in the order of execution.
using OpGraph = std::vector<Result>;

std::vector<SourceLine> FramesOf(const Computation& computation);

// Judges the graphs of one pass through a model, in their order, and remembers its verdicts for the
// later graphs. Thread-safe. It waits for the pills.
class Blame {
 public:
  // With no op if none is known. `is_recorded` says that the tensor's own record tells of it from
  // here on, so that what it spoils needs no cause. A mask has a cause only if it `is_loss`.
  std::optional<Cause> CauseOf(const OpGraph& graph, size_t result, bool is_recorded, bool is_loss);

  // Only if a derivative multiplies by the bad value: 0 times NaN is NaN, however it is masked.
  std::optional<Cause> CauseThatReachesGradients(const OpGraph& graph, size_t result);

 private:
  enum class State : uint8_t { kUnknown, kFinite, kMask, kBad, kRecorded };
  using Candidates = decltype(Cause::candidates);

  struct Verdict {
    State state = State::kUnknown;
    std::optional<Kinds> kinds;  // Nothing if it was not read.
    int64_t number = 0;          // Zero for a value from outside, which was there first.
    Operand operand;
    std::shared_ptr<const Cause> cause;
    bool reaches_gradients = false;
    std::vector<Operand> labels;  // Of a loss.
    // Of an unknown value: the ops that may have spoiled it, unless anything may have.
    std::optional<Candidates> candidates;

    bool is_spoiled() const { return state == State::kBad || state == State::kRecorded; }
  };

  // One op, and the verdicts on its operands.
  struct Case;

  // Needs mutex_.
  Verdict& Judge(const OpGraph& graph, size_t result);

  std::mutex mutex_;
  std::unordered_map<int64_t, Verdict> verdicts_;  // By number. Guarded by mutex_.
};

}  // namespace healthpill::recorder
