// The tensors that are held until it is known whether they are worth reading.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "service/recorder/ops/computation.h"
#include "service/recorder/read.h"

namespace healthpill::recorder {

// A framework's tensor, as it was when it was taken hold of.
class HeldTensor {
 public:
  virtual ~HeldTensor() = default;

  // From now on it can be read only while the program or autograd keeps it.
  virtual void Weaken() = 0;

  virtual bool IsKeptByProgram() const = 0;

  uint64_t bytes = 0;
  // A view keeps all of its base alive. Null for a weight, which lives anyway.
  const void* storage = nullptr;
  uint64_t storage_bytes = 0;
};

// A framework's call of an op, kept so that it can be saved if it fails.
class HeldCall {
 public:
  virtual ~HeldCall() = default;

  // Lets go of its tensors, once it has been judged. Autograd's graph may keep it for much longer.
  virtual void Release() = 0;

  // A GPU tells too late which op failed, so it has to be offered each one's operands to copy. A
  // block has too many for that, and is saved as a whole.
  bool is_saved_with_block = false;
};

// Reads a framework's held tensors.
class TensorReader {
 public:
  struct Request {
    const HeldTensor* tensor;
    Trigger trigger;
    bool is_recorded = false;  // Then it is read even if that takes a copy, or ignores the gate.
  };

  // Nothing if the tensor has been overwritten or freed; or a reading; or why there is none.
  using Answer = std::variant<std::monostate, std::shared_ptr<const Reading>, std::string>;

  virtual ~TensorReader() = default;

  // Other threads may use the tape meanwhile. A tensor with an unusual kind has its rows found.
  virtual std::vector<Answer> Read(std::span<const Request> requests, const Gate* gate) = 0;
};

struct Value;
using ValuePtr = std::shared_ptr<Value>;

// A value, or else a number in the program.
struct Argument {
  ValuePtr value;
  double number = 0;
};
using Arguments = absl::InlinedVector<Argument, 3>;

// What a tensor held between two writes. Views that show all of it share it.
struct Value : Computation {
  std::optional<Arguments> operands;       // Nothing if they were never seen, or were let go.
  std::unique_ptr<HeldTensor> tensor;      // While it may yet be read.
  std::shared_ptr<const Reading> reading;  // If it was read whatever any gate says.
  std::shared_ptr<HeldCall> call;          // Of the op that computed it. It keeps the operands.
  int32_t users = 0;                       // Values on the tape that have this operand.
  int64_t visit = 0;                       // The number of the latest walk that came by.
  uint32_t index = 0;                      // In the latest OpGraph that has it.

  bool is_unread() const { return tensor != nullptr && reading == nullptr; }
};

}  // namespace healthpill::recorder
