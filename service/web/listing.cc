#include "service/web/listing.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <unordered_set>

#include "kernels/status_macros.h"
#include "service/model/summary.h"
#include "service/rules/loss_spike.h"
#include "service/web/curves.h"

namespace healthpill::web {
namespace {

constexpr size_t kMostStepsToOrder = 16;

// The store lists tensors by run. Other ranks' shards and devices are known by differing from ours.
void AddRareTensors(const store::Tensors& tensors, bool has_one_rank, std::vector<int64_t>& ids) {
  std::set<std::pair<std::string_view, Role>> names;
  std::set<std::string_view> devices;
  std::set<int64_t> shards;
  for (const int64_t id : ids) {
    const auto tensor = tensors.find(id);
    if (tensor == tensors.end()) continue;
    names.emplace(tensor->second.tensor, tensor->second.role);
    devices.insert(tensor->second.device);
    if (tensor->second.shard) shards.insert(tensor->second.shard->index);
  }
  const std::unordered_set<int64_t> listed(ids.begin(), ids.end());
  for (const auto& [id, tensor] : tensors) {
    const bool may_be_ours = !names.contains({tensor.tensor, tensor.role}) &&
                             devices.contains(tensor.device) &&
                             (!tensor.shard || shards.contains(tensor.shard->index));
    if (!listed.contains(id) && (has_one_rank || may_be_ours)) ids.push_back(id);
  }
}

std::optional<int64_t> StepOfInterest(const Subject& subject) {
  const diagnosis::Diagnosis& diagnosis = *subject.diagnosis;
  std::vector<int64_t> steps;
  for (const diagnosis::Warning& warning : diagnosis.warnings.list) {
    if (warning.kind == rules::LossSpike::kKind) steps.push_back(warning.first_step);
  }
  if (diagnosis.origin)
    steps.push_back(diagnosis.diverged ? diagnosis.diverged->finding.first_step
                                       : diagnosis.origin->step.number);
  std::erase_if(steps, [&](int64_t step) { return !subject.span.steps.contains(step); });
  return steps.empty() ? std::nullopt : std::optional(steps.back());
}

}  // namespace

std::vector<store::StepKey> TypicalSteps(const Subject& subject, StepSpan steps) {
  // One step of each kind, the fullest first; but the failure is read in its own order, unless it
  // is a light step, which would leave the inner tensors to the end.
  const int64_t first_harmful = subject.FirstHarmfulStep(subject.attempt());
  const auto failure = std::ranges::find(steps, first_harmful, &Step::number);
  const bool is_light = failure != steps.end() && failure->filtered;
  std::map<std::tuple<int64_t, std::optional<int64_t>>, int64_t, std::greater<>> kinds;
  for (const store::StoredStep& step : steps) {
    const auto [kind, is_new] = kinds.try_emplace({step.records, step.graph}, step.number);
    if (step.number == first_harmful) kind->second = step.number;
  }
  std::vector<int64_t> chosen;
  for (const auto& [kind, number] : kinds) {
    if (chosen.size() < kMostStepsToOrder || number == first_harmful) chosen.push_back(number);
  }
  if (const auto bad = std::ranges::find(chosen, first_harmful); bad != chosen.end() && !is_light) {
    std::rotate(chosen.begin(), bad, bad + 1);
  }

  std::vector<store::StepKey> keys;
  keys.reserve(chosen.size());
  for (const int64_t step : chosen) keys.push_back(subject.timeline.KeyOf(step));
  return keys;
}

absl::StatusOr<std::vector<int64_t>> TensorsInOrder(const Subject& subject, StepSpan steps) {
  HP_ASSIGN_OR_RETURN(auto of_steps,
                      subject.reader.Magnitudes(TypicalSteps(subject, steps), std::nullopt));
  std::vector<int64_t> ids;
  std::unordered_set<int64_t> seen;
  for (std::vector<store::MagnitudeSample>& magnitudes : of_steps) {
    std::ranges::sort(magnitudes, {}, &store::MagnitudeSample::order);
    for (const store::MagnitudeSample& each : magnitudes) {
      if (seen.insert(each.tensor_id).second) ids.push_back(each.tensor_id);
    }
  }
  HP_ASSIGN_OR_RETURN(const store::Tensors* tensors,
                      subject.reader.TensorsOf(subject.attempt().run));
  AddRareTensors(*tensors, subject.attempts.front().rank == subject.attempts.back().rank, ids);
  std::erase_if(ids, [&](int64_t id) {
    const auto tensor = tensors->find(id);
    return tensor != tensors->end() && (IsDigest(tensor->second) || IsGradientNorm(tensor->second));
  });
  return ids;
}

absl::StatusOr<FirstMovers> FindFirstMovers(const Subject& subject) {
  const int64_t last = StepOfInterest(subject).value_or(subject.span.steps.last);
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredStep> steps,
                      StepsIn(subject.reader, subject.timeline, {.last = last}));
  if (steps.empty()) return FirstMovers();
  const store::StepKey key = subject.timeline.KeyOf(steps.back().number);
  std::erase_if(steps,
                [graph = steps.back().graph](const Step& step) { return step.graph != graph; });
  std::vector<store::StepKey> keys;
  for (const Step& step :
       std::span(steps).last(std::min(steps.size(), diagnosis::kStepsSearchedForMovers))) {
    keys.push_back(subject.timeline.KeyOf(step.number));
  }
  HP_ASSIGN_OR_RETURN(const std::vector<Record> records,
                      subject.reader.Records(*key.attempt, key.step));
  HP_ASSIGN_OR_RETURN(diagnosis::Movers movers,
                      diagnosis::FindMovers(subject.reader, keys, LossOf(records).name()));
  return FirstMovers{key.step, std::move(movers)};
}

}  // namespace healthpill::web
