// A step of one rank, summed up for the rules that see it as a whole.
#pragma once

#include <optional>
#include <string>

#include "service/model/loss/step_loss.h"
#include "service/rules/rule.h"

namespace healthpill::rules {

// Tells one batch from another, by the pills of all its tensors.
struct Batch {
  uint64_t signature = 0;  // 0 if no data was seen.
  std::string first_tensor;

  // Takes data.
  void Add(const Record& record);
};

// The gradients of a step that are float16 or float8, inner ones too.
struct NarrowGradients {
  int64_t all = 0;
  int64_t zero = 0;
  int64_t subnormal = 0;     // Those whose largest value has few bits left.
  std::string first_tensor;  // Of either.
  Role role = Role::kGradient;
  DType dtype = DType::kFloat16;

  void Add(const Record& record, const Pill& pill);
};

// Whether weights look as initializers leave them, counted by tensor.
struct Freshness {
  int64_t fresh = 0;
  int64_t learned = 0;

  void Add(const Record& weight, const Pill& pill);
};

struct Totals {
  StepLoss loss;
  std::optional<double> learning_rate;
  Batch batch;
  uint64_t weights_digest = 0;  // Of the trained ones, by the figures that every backend agrees on.
  NarrowGradients narrow_gradients;
  // Of weights that no earlier step has had: also how many values they have, and the untrained
  // ones.
  Freshness freshness;
  uint64_t weight_values = 0;
  uint64_t untrained_values = 0;
  bool has_bad_gradient = false;
  // The first of the rank's own gradients, and how often it was computed.
  std::string local_gradient;
  int64_t backward_passes = 0;

  // These are set once the step has ended.
  int64_t step = 0;
  bool has_outcome = false;  // Whether the trainer says that its update was applied or skipped.
  bool may_be_skipped = false;
  bool is_light = false;

  // Takes a record of training that has a pill.
  void Add(const Record& record, Purpose purpose, bool is_inner_gradient);
  void AddEvaluation(const Record& record);
  void AddParameter(const Record& record, bool is_untrained);
};

}  // namespace healthpill::rules
