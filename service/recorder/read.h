// Tensors to readings, on the CPU or on their GPUs, where the work is only queued.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "service/recorder/reading.h"
#include "service/recorder/tensor_view.h"

namespace healthpill::recorder {

// Fails with kOutOfRange for a tensor that needs a compact copy, and as StartOnGpu does.
absl::StatusOr<Reading> Read(const TensorView& tensor);

// Opens when any of its sentinels trips its trigger.
class Gate {
 public:
  // A device knows the triggers that its tensors were read with.
  void Add(const Reading& sentinel, const Trigger& trigger);
  void Open() { is_open_ = true; }

  // Takes over the other's sentinels. Of a device's, only the latest few are kept.
  void Merge(const Gate& other);

  // Both are false while it is for a device to decide.
  bool is_open() const { return is_open_; }
  bool is_closed() const { return !is_open_ && jobs_.empty(); }

  // Whether a sentinel is known to have an unusual kind of value, which is more than a leap.
  bool has_turned_bad() const { return has_turned_bad_; }
  bool may_have_turned_bad() const { return has_turned_bad_ || !jobs_.empty(); }

  std::span<const std::shared_ptr<Job>> jobs() const { return jobs_; }

 private:
  bool is_open_ = false;
  bool has_turned_bad_ = false;
  std::vector<std::shared_ptr<Job>> jobs_;
};

// The same for many, in a few launches, and on a GPU only if the gate opens. It gives nothing where
// Read would fail.
std::vector<std::optional<Reading>> ReadAll(std::span<const TensorView> tensors,
                                            const Gate* gate = nullptr);

// Of a tensor on the CPU. It reads the tensor about twice.
BadRows FindBadRows(const TensorView& tensor);

}  // namespace healthpill::recorder
