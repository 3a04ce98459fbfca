// Judges how much a part matters, from its pills and those before it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "service/model/spike.h"
#include "service/recorder/checker.h"
#include "service/recorder/part.h"
#include "service/recorder/summarizer.h"
#include "service/recorder/suspicion.h"

namespace healthpill::recorder {

// For one thread at a time.
class Triage {
 public:
  explicit Triage(bool has_light_steps, bool makes_summaries = false)
      : has_light_steps_(has_light_steps), makes_summaries_(makes_summaries) {}

  void Recall(const rules::EarlierSteps& earlier) { checker_.Recall(earlier); }

  // Takes a settled part. If that ends its step, this sets its trend and its summary.
  Verdict Judge(Part& part);

 private:
  // Of a tensor in one role.
  struct History {
    Kinds kinds = 0;  // That it has ever had.
    Peak peak;
    Suspicion suspicion;
  };

  // All that has one name.
  struct Tensor {
    std::array<History, kRoles> by_role;
    MissingGradient missing_gradient;

    History& In(Role role) { return by_role.at(static_cast<size_t>(role)); }
  };

  Tensor& Find(const TensorName& name);
  void JudgeRow(const Part& part, const Row& row, Verdict& verdict);
  bool RaisesSuspicion(Role role, DType dtype, const Pill& pill, Tensor& tensor) const;
  void EndStep(Part& part, const std::optional<rules::CheckedStep>& checked, Verdict& verdict);

  const bool has_light_steps_;
  const bool makes_summaries_;
  int64_t ended_steps_ = 0;
  std::unordered_map<std::string, Tensor> tensors_;
  // A step mostly has the names of the one before, in the same order, and that saves the hashing.
  std::vector<std::pair<TensorName, Tensor*>> sequence_;
  size_t place_in_sequence_ = 0;
  int64_t skips_in_a_row_ = 0;
  bool was_loss_suspect_ = false;
  Checker checker_;
  Summarizer summarizer_;
};

}  // namespace healthpill::recorder
