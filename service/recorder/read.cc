#include "service/recorder/read.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"
#include "kernels/strided.h"
#include "service/recorder/gpu.h"

namespace healthpill::recorder {
namespace {

bool NeedsGpu(const TensorView& tensor) {
  return tensor.device != TensorView::kCpu && tensor.count() > 0;
}

absl::Status CheckReadable(const TensorView& tensor) {
  if (tensor.data == nullptr && tensor.count() > 0) {
    return absl::InvalidArgumentError("the tensor has no memory of its own");
  }
  if (NeedsGpu(tensor) && !IsReadableOnGpu(tensor)) {
    return absl::OutOfRangeError("the tensor is scattered over the GPU's memory");
  }
  return absl::OkStatus();
}

Pill Reduce(const TensorView& tensor) {
  return ReduceOnCpu(Runs(tensor.data, tensor.dtype, tensor.shape, tensor.strides));
}

Reading ReadingOf(const TensorView& tensor, LazyPill pill) {
  return {std::move(pill), std::string(Name(tensor.dtype)), tensor.shape,
          tensor.device == TensorView::kCpu ? "cpu" : absl::StrCat("cuda:", tensor.device)};
}

// Halves the rows from `first` on, until it has found enough.
// NOLINTNEXTLINE(misc-no-recursion): at most 64 deep.
void BisectRows(const TensorView& tensor, int64_t first, int64_t count, BadRows& found) {
  if (found.count == BadRows::kMost || !std::in_range<uint32_t>(first)) return;
  TensorView rows = tensor;
  rows.shape[0] = count;
  rows.data = static_cast<const std::byte*>(tensor.data) +
              first * tensor.strides[0] * static_cast<int64_t>(ElementBytes(tensor.dtype));
  if (KindsIn(Reduce(rows)) == 0) return;
  if (count == 1) {
    found.indices.at(found.count++) = static_cast<uint32_t>(first);
    return;
  }
  BisectRows(tensor, first, count / 2, found);
  BisectRows(tensor, first + count / 2, count - count / 2, found);
}

}  // namespace

absl::StatusOr<Reading> Read(const TensorView& tensor) {
  HP_RETURN_IF_ERROR(CheckReadable(tensor));
  if (!NeedsGpu(tensor)) return ReadingOf(tensor, LazyPill(Reduce(tensor)));
  HP_ASSIGN_OR_RETURN(auto job, StartOnGpu({&tensor, 1}, {}));
  return ReadingOf(tensor, LazyPill(std::move(job), 0));
}

void Gate::Add(const Reading& sentinel, const Trigger& trigger) {
  if (!sentinel.pill) return;
  if (const Pill* pill = sentinel.known()) {
    is_open_ |= trigger.IsTrippedBy(*pill);
    has_turned_bad_ |= (KindsIn(*pill) & ~trigger.usual) != 0;
  } else if (const LazyPill::Owed* owed = sentinel.pill->sole_part()) {
    if (jobs_.empty() || jobs_.back() != owed->job) jobs_.push_back(owed->job);
  } else {
    is_open_ = true;
  }
}

void Gate::Merge(const Gate& other) {
  constexpr ptrdiff_t kMostJobs = 64;
  is_open_ |= other.is_open_;
  has_turned_bad_ |= other.has_turned_bad_;
  jobs_.insert(jobs_.end(), other.jobs_.begin(), other.jobs_.end());
  if (std::ssize(jobs_) > kMostJobs) jobs_.erase(jobs_.begin(), jobs_.end() - kMostJobs);
}

std::vector<std::optional<Reading>> ReadAll(std::span<const TensorView> tensors, const Gate* gate) {
  struct Group {
    std::vector<size_t> indices;  // In `tensors`.
    std::vector<TensorView> tensors;
  };
  std::map<std::pair<int, uintptr_t>, Group> by_stream;
  std::vector<std::optional<Reading>> readings(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorView& tensor = tensors[i];
    if (!CheckReadable(tensor).ok()) continue;
    if (NeedsGpu(tensor)) {
      Group& group = by_stream[{tensor.device, tensor.stream}];
      group.indices.push_back(i);
      group.tensors.push_back(tensor);
    } else {
      readings[i] = ReadingOf(tensor, LazyPill(Reduce(tensor)));
    }
  }
  std::span<const std::shared_ptr<Job>> sentinels;
  if (gate != nullptr && !gate->is_open()) sentinels = gate->jobs();
  for (const auto& [stream, group] : by_stream) {
    const absl::StatusOr<std::shared_ptr<Job>> job = StartOnGpu(group.tensors, sentinels);
    if (!job.ok()) continue;
    for (size_t i = 0; i < group.indices.size(); ++i) {
      readings[group.indices[i]] = ReadingOf(group.tensors[i], LazyPill(*job, i));
    }
  }
  return readings;
}

BadRows FindBadRows(const TensorView& tensor) {
  BadRows found{};
  if (!tensor.shape.empty()) BisectRows(tensor, 0, tensor.shape[0], found);
  return found;
}

}  // namespace healthpill::recorder
