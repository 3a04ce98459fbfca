#include "service/diagnosis/trace/detector.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "kernels/status_macros.h"

namespace healthpill::diagnosis {
namespace {

// A step that has not ended after this many more never will: its server was killed.
constexpr size_t kStepsUntilAbandoned = 8;

// Bad gradients that are absorbed stay suspect for this many steps. They may be skipped steps that
// --every makes hard to tell, and if they joined the baseline, the scale's collapse would go
// unseen.
constexpr int64_t kStepsUntilGradientsAreExpected = 64;

constexpr size_t kStepsRemembered = 1024;

// Nothing if no weight was seen in both.
std::optional<bool> WeightsAreUnchanged(const Snapshot& a, const Snapshot& b) {
  std::optional<bool> unchanged;
  for (const Record& weight : a.records()) {
    if (!IsParameter(weight)) continue;
    const Record* other = b.Nearest(weight.tensor, Role::kWeight, weight.order + 1);
    if (other == nullptr) continue;
    if (!IsUnchanged(weight, *other)) return false;
    unchanged = true;
  }
  return unchanged;
}

const Record* FirstBadGradient(const Snapshot& now) {
  const auto found = std::ranges::find_if(now.newly_bad(),
                                          [](const Record* bad) { return IsGradient(bad->role); });
  return found != now.newly_bad().end() ? *found : nullptr;
}

const Record* FirstBadLoss(const Snapshot& now) {
  const auto found =
      std::ranges::find_if(now.newly_bad(), [&](const Record* bad) { return now.IsLoss(*bad); });
  return found != now.newly_bad().end() ? *found : nullptr;
}

// Of a step whose update was left out. Nothing if this rank's own values were finite.
std::optional<Failure> FailureOfDrop(Snapshot now) {
  const Record* loss = FirstBadLoss(now);
  const Record* harmed = loss != nullptr ? loss : FirstBadGradient(now);
  if (harmed == nullptr) return std::nullopt;
  Records origins = Tracer(now).OriginsOf({harmed});
  return Failure{std::move(now), std::move(origins), *harmed};
}

// The first tensor of the next step that shows the harm of damage that left `now` unseen.
const Record* HarmInNextStep(const Snapshot& now, const Record& origin, const Snapshot& next) {
  // A gradient can do harm only through state, so where that is watched, nothing else counts.
  const bool only_state =
      IsGradient(origin.role) && std::ranges::any_of(next.records(), IsState, &Record::role);
  const Tracer tracer(next);
  for (const Record* bad : next.newly_bad()) {
    if (IsGradient(bad->role) || tracer.IsMask(*bad) ||
        now.NewlyBad(bad->tensor, bad->role) != nullptr) {
      continue;
    }
    // A tensor that a light step left unread may have been as bad then.
    if (bad->role == Role::kActivation && now.LeftUnread(bad->tensor)) continue;
    // Everything in a first step is new, constants too. They did not cause a fault further on.
    const bool may_follow = !now.is_first() || bad->order < origin.order;
    if (IsState(bad->role) || (may_follow && !only_state)) return bad;
  }
  return nullptr;
}

}  // namespace

Detector::Detector(store::Reader& reader, store::StoredAttempt attempt)
    : reader_(reader),
      attempt_(std::move(attempt)),
      watch_(NamePattern::Parse(attempt_.watch).value_or(NamePattern())) {}

absl::Status Detector::Advance(Extent extent) {
  HP_RETURN_IF_ERROR(ListSteps());
  facts_.reset();
  bool has_stopped = false;
  if (extent == Extent::kSettledSteps && !steps_.empty() && steps_.back().bad_records > 0) {
    HP_ASSIGN_OR_RETURN(const TrainerFacts trainer, LoadTrainerFacts());
    has_stopped = trainer.state == TrainerState::kStopped;
  }
  const auto settled = [&](size_t index) {
    return index < steps_.size() &&
           (has_stopped || steps_[index].ended || index + kStepsUntilAbandoned < steps_.size());
  };
  for (; visited_ < steps_.size() && !failure_; ++visited_) {
    if (extent == Extent::kSettledSteps && !settled(visited_)) break;
    const bool needs_next = !steps_[visited_].skipped.value_or(false);
    if (extent == Extent::kSettledSteps && needs_next && !settled(visited_ + 1)) {
      // Harm within the step can be reported without waiting for the next one.
      HP_ASSIGN_OR_RETURN(failure_, JudgeStep(steps_[visited_].number));
      break;
    }
    HP_RETURN_IF_ERROR(Visit(visited_));
  }
  if (extent != Extent::kAllSteps || failure_) return absl::OkStatus();
  // A run that stops at a bad loss has not survived it.
  for (const auto& [graph, streak] : streaks_) {
    const auto is_applied = [](const Step& step) { return step.skipped == false; };
    if (!streak.bad_losses.empty() &&
        std::ranges::none_of(std::span(steps_).subspan(streak.last), is_applied)) {
      return FailAtBadLoss(streak.bad_losses.front());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Failure>> Detector::JudgeStep(int64_t number) {
  const size_t index = IndexOf(number);
  if (index == steps_.size() || steps_[index].number != number) return std::nullopt;
  HP_ASSIGN_OR_RETURN(const bool has_new_kinds, HasNewKinds(steps_[index]));
  if (!has_new_kinds) return std::nullopt;
  HP_ASSIGN_OR_RETURN(Snapshot now, Load(index));
  return Judge(now, index);
}

absl::StatusOr<std::optional<Failure>> Detector::ExplainStep(int64_t number) {
  HP_ASSIGN_OR_RETURN(std::optional<Failure> failure, JudgeStep(number));
  HP_ASSIGN_OR_RETURN(const bool was_dropped, WasDropped(number));
  const size_t index = IndexOf(number);
  if (failure || !was_dropped || index == steps_.size() || steps_[index].number != number) {
    return failure;
  }
  HP_ASSIGN_OR_RETURN(Snapshot now, Load(index));
  return FailureOfDrop(std::move(now));
}

size_t Detector::IndexOf(int64_t number) const {
  return std::ranges::lower_bound(steps_, number, {}, &Step::number) - steps_.begin();
}

absl::StatusOr<Snapshot> Detector::Load(size_t index) {
  const store::StoredStep& step = steps_[index];
  HP_ASSIGN_OR_RETURN(std::vector<Record> records, reader_.Records(attempt_, step.number));
  HP_ASSIGN_OR_RETURN(std::shared_ptr<const Dataflow> flow, FlowOf(step));
  Coverage coverage{std::move(flow), watch_};
  if (step.filtered) {
    coverage.only.emplace();
    // In an outline a gradient has its tensor's name, and may have been read without it.
    const bool is_outline = coverage.flow->graph().is_outline;
    for (const Record& record : records) {
      if (!is_outline || record.role != Role::kGradient) coverage.only->insert(record.tensor);
    }
  }
  std::vector<Cause> causes;
  if (step.bad_records > 0 && coverage.flow->graph().is_outline) {
    HP_ASSIGN_OR_RETURN(const std::span<const Fact> facts, LoadFacts());
    for (const Fact& fact : facts) {
      std::optional<Cause> cause = fact.step == step.number ? ToCause(fact) : std::nullopt;
      if (cause) causes.push_back(*std::move(cause));
    }
  }
  return Snapshot(step, std::move(records), std::move(causes), std::move(coverage), baseline_,
                  !Neighbour(index, -1));
}

std::set<int64_t> Detector::EvidenceSteps() const {
  std::set<int64_t> numbers;
  for (const size_t index : with_new_kinds_) {
    for (const size_t other : {index, index + 1, Neighbour(index, -1).value_or(index),
                               Neighbour(index, +1).value_or(index)}) {
      if (other < steps_.size()) numbers.insert(steps_[other].number);
    }
  }
  return numbers;
}

void Detector::ForgetOldSteps() {
  if (visited_ < 2 * kStepsRemembered) return;
  const size_t forgotten = visited_ - kStepsRemembered;
  steps_ = {steps_.begin() + static_cast<ptrdiff_t>(forgotten), steps_.end()};
  visited_ = kStepsRemembered;
  std::erase_if(streaks_, [&](const auto& entry) { return entry.second.last < forgotten; });
  for (auto& [graph, streak] : streaks_) streak.last -= forgotten;
  skipped_steps_.clear();
  harmless_patterns_.clear();
  with_new_kinds_.clear();
}

absl::Status Detector::ListSteps() {
  if (visited_ > 0 && steps_[visited_ - 1].number == std::numeric_limits<int64_t>::max()) {
    return absl::OkStatus();
  }
  const int64_t first = visited_ < steps_.size() ? steps_[visited_].number
                        : steps_.empty()         ? std::numeric_limits<int64_t>::min()
                                                 : steps_.back().number + 1;
  HP_ASSIGN_OR_RETURN(std::vector<store::StoredStep> fresh, reader_.Steps(attempt_, {first}));
  steps_.resize(visited_);
  for (store::StoredStep& step : fresh) {
    HP_RETURN_IF_ERROR(FlowOf(step).status());
    step.iteration = TrainingIteration(step);
    steps_.push_back(step);
  }
  return absl::OkStatus();
}

// TensorFlow counts the runs of each set of fetches apart, and a chief now and then trains with a
// summary among them. Only the sum over all graphs that train agrees between ranks.
int64_t Detector::TrainingIteration(const Step& step) {
  if (const auto graph = step.graph ? training_runs_.find(*step.graph) : training_runs_.end();
      graph != training_runs_.end()) {
    all_training_runs_ += step.iteration + 1 - std::exchange(graph->second, step.iteration + 1);
  }
  return all_training_runs_ > 0 ? all_training_runs_ - 1 : step.iteration;
}

absl::Status Detector::Visit(size_t index) {
  HP_ASSIGN_OR_RETURN(const bool has_new_kinds, HasNewKinds(steps_[index]));
  if (has_new_kinds) {
    with_new_kinds_.push_back(index);
    HP_ASSIGN_OR_RETURN(Snapshot now, Load(index));
    HP_ASSIGN_OR_RETURN(failure_, Judge(now, index));
    // In a step that is still running, it is too soon to say that anything was absorbed.
    if (failure_ || (!steps_[index].ended && index + 1 == steps_.size())) return absl::OkStatus();

    HP_ASSIGN_OR_RETURN(const bool skipped, WasSkipped(now, index));
    NoteAbsorbed(now, skipped);
    if (skipped) return NoteSkipped(std::move(now), index);
  }
  // The trainer may have skipped the step for another rank's gradients.
  if (steps_[index].skipped.value_or(false)) skipped_steps_.push_back(steps_[index].number);
  return absl::OkStatus();
}

void Detector::NoteAbsorbed(const Snapshot& now, bool skipped) {
  if (!skipped && FirstBadGradient(now) != nullptr) ++steps_with_absorbed_gradients_;
  const Tracer tracer(now);
  for (const Record& record : now.records()) {
    const Kinds kinds = NonFiniteKinds(record.summary);
    // Next time such gradients may be applied, so they stay out of the baseline.
    if (kinds == 0 || (skipped && IsGradient(record.role))) continue;
    // Neither does a tensor that may have spoiled those gradients.
    if (now.step().skipped.value_or(false) && !tracer.IsMask(record)) continue;
    if (expected_names_.insert(record.tensor).second) expected_.push_back(record);
    if (!IsGradient(record.role) ||
        steps_with_absorbed_gradients_ > kStepsUntilGradientsAreExpected) {
      baseline_.Add(record, kinds);
    }
  }
}

absl::Status Detector::NoteSkipped(Snapshot now, size_t index) {
  const bool has_bad_loss = FirstBadLoss(now) != nullptr;
  const std::optional<int64_t> graph = steps_[index].graph;
  auto streak = streaks_.find(graph);
  if (streak == streaks_.end() || Neighbour(index, -1) != streak->second.last) {
    streak = streaks_.insert_or_assign(graph, Streak{std::move(now)}).first;
  }
  streak->second.last = index;
  skipped_steps_.push_back(steps_[index].number);
  HP_ASSIGN_OR_RETURN(const bool was_dropped, WasDropped(steps_[index].number));
  if (was_dropped) {
    if (++streak->second.length < kDropsUntilFailure) return absl::OkStatus();
    const int64_t first = streak->second.first.step().number;
    std::erase_if(skipped_steps_, [&](int64_t step) { return step >= first; });
    failure_ = FailureOfDrop(std::move(streak->second.first));
    return absl::OkStatus();
  }
  std::vector<int64_t>& bad_losses = streak->second.bad_losses;
  bad_losses.push_back(steps_[index].number);
  if (!has_bad_loss) bad_losses.clear();
  if (std::ssize(bad_losses) > kMostBadLossesInARow) return FailAtBadLoss(bad_losses.front());
  if (++streak->second.length <= kMostSkippedInARow) return absl::OkStatus();

  Snapshot& first = streak->second.first;
  std::erase_if(skipped_steps_, [&](int64_t step) { return step >= first.step().number; });
  const Record* gradient = FirstBadGradient(first);
  Records origins = Tracer(first).OriginsOf({gradient != nullptr ? gradient : FirstBadLoss(first)});
  failure_.emplace(Failure{std::move(first), std::move(origins)});
  return absl::OkStatus();
}

absl::Status Detector::FailAtBadLoss(int64_t number) {
  HP_ASSIGN_OR_RETURN(Snapshot first, Load(IndexOf(number)));
  const Record* loss = FirstBadLoss(first);
  if (loss == nullptr) return absl::OkStatus();  // The step has been thinned out.
  std::erase_if(skipped_steps_, [&](int64_t step) { return step >= number; });
  Records origins = Tracer(first).OriginsOf({loss});
  failure_.emplace(Failure{std::move(first), std::move(origins), *loss});
  return absl::OkStatus();
}

absl::StatusOr<bool> Detector::HasNewKinds(const store::StoredStep& step) {
  if (step.bad_records == 0 || harmless_patterns_.contains(step.pattern)) return false;
  HP_ASSIGN_OR_RETURN(const std::vector<store::BadRecord> records,
                      reader_.BadRecords(attempt_, step.number));
  const bool has_new_kinds = std::ranges::any_of(records, [&](const store::BadRecord& bad) {
    return (bad.kinds & ~baseline_.Of(*bad.tensor)) != 0;
  });
  // The step may have been thinned out since it was listed.
  if (!has_new_kinds && std::ssize(records) >= step.bad_records) {
    harmless_patterns_.insert(step.pattern);
  }
  return has_new_kinds;
}

// Takes the snapshot if it shows a failure.
absl::StatusOr<std::optional<Failure>> Detector::Judge(Snapshot& now, size_t index) {
  const Tracer tracer(now);
  if (!tracer.harmed().empty()) {
    Records origins = tracer.OriginsOf(tracer.harmed());
    return Failure{std::move(now), std::move(origins), *tracer.harmed().front()};
  }
  if (tracer.loose_ends().empty() || now.step().skipped.value_or(false)) return std::nullopt;
  HP_ASSIGN_OR_RETURN(const bool ended_training, EndedTraining(now, index, tracer.loose_ends()));
  if (ended_training) {
    Records origins = tracer.OriginsOf(tracer.loose_ends());
    const Record& first = *origins.front();
    return Failure{std::move(now), std::move(origins), first};
  }
  if (index + 1 == steps_.size()) return std::nullopt;
  HP_ASSIGN_OR_RETURN(const Snapshot next, Load(index + 1));
  const Record* origin = tracer.OriginsOf(tracer.loose_ends()).front();
  const Record* harmed = HarmInNextStep(now, *origin, next);
  if (harmed == nullptr) return std::nullopt;
  return Failure{std::move(now), {origin}, *harmed};
}

// Whether the trainer got no further than these bad values, which then count as harm.
absl::StatusOr<bool> Detector::EndedTraining(const Snapshot& now, size_t index,
                                             const Records& loose_ends) {
  if (now.step().skipped.has_value()) return false;
  HP_ASSIGN_OR_RETURN(const TrainerFacts trainer, LoadTrainerFacts());
  if (trainer.halted_steps.contains(now.step().number)) return true;
  const auto is_gradient = [](const Record* record) { return IsGradient(record->role); };
  const bool would_be_skipped =
      !skipped_steps_.empty() && std::ranges::all_of(loose_ends, is_gradient);
  if (index + 1 < steps_.size() || would_be_skipped) return false;
  // Only a trainer that shows its model's inputs says how each whole step ended.
  return trainer.state == TrainerState::kStopped ||
         (trainer.state == TrainerState::kClosed && now.HasTrainingInput());
}

absl::StatusOr<TrainerFacts> Detector::LoadTrainerFacts() {
  HP_ASSIGN_OR_RETURN(const std::span<const Fact> facts, LoadFacts());
  return TrainerFacts::From(facts);
}

absl::StatusOr<std::span<const Fact>> Detector::LoadFacts() {
  if (!facts_) {
    HP_ASSIGN_OR_RETURN(auto facts, reader_.Facts({&attempt_, 1}));
    facts_ = std::move(facts[0]);
    dropped_steps_ = TrainerFacts::From(*facts_).dropped_steps;
  }
  return *facts_;
}

absl::StatusOr<bool> Detector::WasDropped(int64_t number) {
  HP_RETURN_IF_ERROR(LoadFacts().status());
  return dropped_steps_.contains(number);
}

// Weights are seen either before their update or after it, so both neighbouring steps are compared.
absl::StatusOr<bool> Detector::WasSkipped(const Snapshot& now, size_t index) {
  if (now.step().skipped == true && FirstBadLoss(now) != nullptr) return true;
  if (FirstBadGradient(now) == nullptr) return false;
  if (now.step().skipped) return *now.step().skipped;
  bool weights_moved = false;
  for (const int direction : {+1, -1}) {
    const std::optional<size_t> neighbour = Neighbour(index, direction);
    if (!neighbour) continue;
    HP_ASSIGN_OR_RETURN(const Snapshot other, Load(*neighbour));
    const std::optional<bool> unchanged = WeightsAreUnchanged(now, other);
    if (unchanged.value_or(false)) return true;
    weights_moved |= unchanged.has_value();
  }
  // A graph whose weights are not watched may just as well mask its bad gradients, and train on.
  return !weights_moved && !now.has_all_edges();
}

absl::StatusOr<std::shared_ptr<const Dataflow>> Detector::FlowOf(const Step& step) {
  static const auto kNoGraph = std::make_shared<const Dataflow>(Graph{.is_outline = true});
  if (!step.graph) return kNoGraph;
  if (!flows_.contains(*step.graph)) {
    HP_ASSIGN_OR_RETURN(std::vector<Graph> graphs,
                        reader_.Graphs(attempt_, flows_.empty() ? 0 : flows_.rbegin()->first + 1));
    for (Graph& graph : graphs) {
      const auto flow = std::make_shared<const Dataflow>(std::move(graph));
      flows_[flow->graph().number] = flow;
      if (flow->AnyNodeHas(op::kStepsWeight)) training_runs_[flow->graph().number] = 0;
    }
  }
  return flows_.try_emplace(*step.graph, kNoGraph).first->second;
}

std::optional<size_t> Detector::Neighbour(size_t index, int direction) const {
  for (size_t other = index + direction; other < steps_.size(); other += direction) {
    if (steps_[other].graph == steps_[index].graph && steps_[other].records > 0) return other;
  }
  return std::nullopt;
}

}  // namespace healthpill::diagnosis
