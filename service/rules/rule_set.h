// Runs all the rules on the steps of one attempt.
#pragma once

#include <memory>
#include <vector>

#include "service/model/record.h"
#include "service/rules/purposes.h"

namespace healthpill::rules {

// What a resumed trainer had done before: records and steps, in order.
struct EarlierSteps {
  std::vector<Entry> first;   // The loss of the run's first steps.
  std::vector<Entry> latest;  // The loss of its latest steps, and all of the very last.
};

// For one thread at a time.
class RuleSet {
 public:
  RuleSet();
  ~RuleSet();

  // Takes an outline, a probe, a record, or a step after its records. Appends the findings that
  // began, changed or ended with it, and facts about them.
  void Add(const Entry& entry, std::vector<Entry>& found);

  // Warms the rules up on stored steps, whose findings are stored already. Those that still hold
  // are made anew, but for a divergence, which the diagnosis follows across the restart.
  void Recall(const EarlierSteps& earlier);

  Purposes& purposes();
  bool has_begun() const;  // Whether it has had a record.
  bool is_full() const;    // Whether it follows more tensors than one trainer may have.

 private:
  class State;

  const std::unique_ptr<State> state_;
};

}  // namespace healthpill::rules
