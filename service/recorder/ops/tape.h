// The ops of one thread and their tensors, from when they run until a sentinel has been read.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "service/recorder/ops/blame.h"
#include "service/recorder/ops/value.h"

namespace healthpill::recorder {

// A value that may spoil gradients although no sentinel after it shows anything.
struct Suspect {
  enum class Question : uint8_t {
    kNone,        // It only opens its block's gate.
    kHidden,      // Which op made it bad, if it reaches a gradient although `hidden_by` masks it?
    kGradient,    // It is a gradient that ops computed. Which made it bad?
    kDerivative,  // It is the gradient that `derivative` gave. Were those `given` finite?
  };

  ValuePtr value;
  History* history;
  Question question = Question::kNone;
  const Function* hidden_by = nullptr;
  std::shared_ptr<const OpGraph> derivative;  // The op's operands if they were read, and the op.
  std::vector<ValuePtr> given;
  std::shared_ptr<HeldCall> call;  // Of the op, in the forward pass.
  bool travels = false;  // If it is bad, so is a sentinel of its block, unless it does no harm.

  // The tape sets these.
  int64_t number = 0;
  bool is_sentinel = false;

  // Otherwise it waits for the end of its block.
  bool is_urgent() const { return question != Question::kNone && (is_sentinel || !travels); }
};

// For one thread at a time. Another may come in while a tensor is read or let go.
class Tape {
 public:
  struct Limits {
    // What is held, beside the latest op's tensors. Past the bytes, the largest are held weakly.
    uint64_t bytes_in_model = uint64_t{2} << 30;
    uint64_t bytes_outside = uint64_t{256} << 20;
    size_t values_in_model = size_t{1} << 16;
    size_t values_outside = size_t{1} << 12;
    // What a block of a light step may read besides its sentinels.
    uint64_t ungated_bytes = uint64_t{64} << 20;
  };

  explicit Tape(std::shared_ptr<TensorReader> reader) : reader_(std::move(reader)) {}

  TensorReader& reader() const { return *reader_; }
  const std::shared_ptr<Blame>& blame() const { return blame_; }
  int64_t NextNumber() { return ++numbers_; }

  // What was noted before a model was called does not belong to its first block.
  void EnterModel(bool is_training);
  void Exit();
  bool is_in_model() const { return is_in_model_; }  // Or in a backward pass.

  // `tensor` may be null.
  ValuePtr Add(Computation computation, std::optional<Arguments> operands,
               std::unique_ptr<HeldTensor> tensor);
  void LetGo(Value& value);  // Of its tensor, which can then no longer be read.
  void HoldAgain(const ValuePtr& value, std::unique_ptr<HeldTensor> tensor);

  // For values that are about to be overwritten or freed. In a light step, within the budget.
  void ReadNow(std::span<const ValuePtr> values, History& history);

  void AddSuspect(Suspect suspect);
  // Whether a backward pass may go through it. A reentrant checkpoint first runs without gradients.
  bool MayHaveGradient(const Value& value) const {
    return value.has_gradient || (is_training_ && value.function != nullptr);
  }
  // `result` is that of an op that can keep a bad operand from it, perhaps by a mask.
  void SuspectHidden(const Value& result, bool is_masked);
  std::vector<Suspect> TakeSuspects(bool ends_block);

  bool has_urgent_suspects() const;

  // Whether the block's budget has room for reading the value, which then takes that room.
  bool Afford(const Value& value);

  // Whether one of the values was computed from `source`.
  bool Feeds(const Value& source, std::span<const ValuePtr> values);

  // Values of this block that no op has used, and that the program keeps: they leave the block.
  std::vector<ValuePtr> FindSideOutputs() const;

  // The roots and their ancestors; if the block has ended, all its other values too. They are off
  // the tape then, and Release must follow.
  std::vector<ValuePtr> Take(std::span<const ValuePtr> roots, bool ends_block);
  void Release(std::span<const ValuePtr> taken);

  // Lets go of everything, and forgets all verdicts.
  void Clear();

  uint64_t held_bytes() const { return held_bytes_; }

  Limits limits;
  bool is_light = false;
  // While gradients are clipped or weights are updated. A light step then reads nothing ungated.
  bool is_in_update = false;

 private:
  struct Entry {
    int64_t number;
    ValuePtr value;
  };

  struct Storage {
    uint64_t bytes = 0;
    size_t holders = 0;
  };

  bool IsWithinBudget(const Value& value) const;
  void Hold(const ValuePtr& value, std::unique_ptr<HeldTensor> tensor);
  void Uncount(HeldTensor& tensor);
  void DropOldest(size_t count);
  void WeakenLargest(const Value& latest, uint64_t most_bytes);
  std::vector<ValuePtr> WithAncestors(std::span<const ValuePtr> roots);

  std::shared_ptr<TensorReader> reader_;
  std::shared_ptr<Blame> blame_ = std::make_shared<Blame>();
  std::deque<Entry> entries_;  // Some have been taken since.
  std::vector<Suspect> suspects_;
  absl::flat_hash_map<const void*, Storage> storages_;
  uint64_t held_bytes_ = 0;
  uint64_t ungated_bytes_ = 0;  // Of this block.
  int64_t numbers_ = 0;
  int64_t model_start_ = 0;  // The last number from before the model was called.
  bool is_in_model_ = false;
  bool is_training_ = false;
  bool has_gradients_ =
      false;  // Whether this block has any, as a model's has whose call is unseen.
};

}  // namespace healthpill::recorder
