// Turns one trainer's batches into a store's entries, whether they come from a stream or a file.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/engine.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/debugger/debugger.h"
#include "service/model/name_limiter.h"

namespace healthpill::native {

// Without its tensors.
Step ToStep(const v1::Step& sent);

// For one thread at a time.
class Translator {
 public:
  using Value = std::shared_ptr<debugger::Buffer>;

  struct Output {
    std::function<void(Entry)> write;  // A step comes after its records.
    // For a tensor that comes as data: room for its value, if that is wanted; and then the value.
    std::function<Value(const std::string& tensor, uint64_t bytes)> reserve_value =
        [](const std::string&, uint64_t) { return Value(); };
    std::function<void(const Record&, const Value&)> keep_value = [](const Record&, const Value&) {
    };
  };

  // The engine must outlive it.
  Translator(Engine& engine, Output output) : engine_(engine), output_(std::move(output)) {}

  void Translate(const v1::Batch& batch);

  // Whether a tensor continues in the next batch.
  bool awaits_data() const { return incoming_.has_value(); }

 private:
  // A tensor that comes as data, of which more may be due.
  struct Incoming {
    Record record;
    Reduction reduction;
    uint64_t missing_bytes;
    Value value;  // Null unless it is to be kept.
  };

  // A record whose pill a GPU may still owe.
  struct Reduced {
    Record record;
    std::future<Pill> pill;
    Value value;
  };

  void WriteFacts(const v1::Batch& batch) const;
  void Describe(const v1::Batch& batch);
  absl::Status CheckNode(const v1::Node& node);
  void AddStep(const v1::Step& step, bool is_last);
  void AddSummary(const v1::Step& step) const;
  absl::Status AddTensor(const v1::Tensor& tensor, int64_t step, int64_t order, bool is_last);
  void AddData(const std::string& data, bool may_continue);
  void RefuseIncoming(const std::string& reason);
  void Refuse(Reject reject) const;
  void WriteReducedAndSteps();

  Engine& engine_;
  const Output output_;
  bool has_introduced_ = false;
  int64_t time_us_ = 0;  // Of the batch, if it is from a file.
  NameLimiter name_limiter_;
  size_t outline_bytes_ = 0;

  std::optional<Incoming> incoming_;
  std::vector<Reduced> reduced_;
  std::vector<Step> steps_;  // Written after their records, so that one that has ended is whole.
};

}  // namespace healthpill::native
