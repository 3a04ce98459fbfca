#include "service/recorder/ops/search.h"

#include <algorithm>
#include <ranges>

namespace healthpill::recorder {
namespace {

bool IsReady(const OpGraph& graph) {
  return std::ranges::all_of(graph | std::views::reverse, [](const Result& result) {
    return result.reading == nullptr || result.reading->IsReady();
  });
}

bool IsKnownFinite(const Result& result) {
  const std::optional<Pill> pill = result.reading ? result.reading->Await() : std::nullopt;
  return pill && KindsIn(*pill) == 0;
}

Cause CauseInDerivative(const Search& search) {
  const OpGraph& op = *search.derivative;
  const Reading& gradient = *search.reading;
  const BadRows rows = gradient.AwaitRows();
  Cause cause{.op = op.back().function->name,
              .output = gradient,
              .frames = FramesOf(op.back()),
              .rows = {rows.indices.begin(), rows.indices.begin() + rows.count},
              .is_backward = true};
  for (const Result& operand : std::span(op).first(op.size() - 1)) {
    cause.operands.push_back(operand.AsOperand());
  }
  if (!cause.operands.empty()) return cause;
  for (const size_t given : search.given) {
    cause.operands.push_back({"the gradient that it was given",
                              *search.evidence->graph[given].reading, Input::Kind::kGradient});
  }
  return cause;
}

}  // namespace

Row Replay::Of(Row captured) const {
  if (auto* reading = std::get_if<Reading>(&captured.reading)) {
    *reading = reading->InReplay(job_in_replay_);
  }
  if (captured.scale) captured.scale = std::make_shared<LazyPill>(Of(*captured.scale));
  return captured;
}

std::shared_ptr<const Reading> Replay::Of(const std::shared_ptr<const Reading>& captured) const {
  if (captured == nullptr || captured->known() != nullptr) return captured;
  return std::make_shared<Reading>(captured->InReplay(job_in_replay_));
}

OpGraph Replay::Of(OpGraph captured) const {
  for (Result& result : captured) result.reading = Of(result.reading);
  return captured;
}

std::shared_ptr<Evidence> Replay::Of(const Evidence& captured) {
  std::shared_ptr<Evidence>& replayed = evidence_[&captured];
  if (replayed == nullptr) replayed = std::make_shared<Evidence>(Of(captured.graph), blame_);
  return replayed;
}

bool Search::IsReady() {
  if (!reading->IsReady() || (derivative && !recorder::IsReady(*derivative))) return false;
  if (evidence == nullptr || evidence->is_ready) return true;
  return evidence->is_ready = recorder::IsReady(evidence->graph);
}

std::optional<Cause> Search::Conclude() {
  using enum Suspect::Question;
  const std::optional<Pill> pill = reading->Await();
  if (!pill) return std::nullopt;
  const bool is_news = evidence != nullptr && (KindsIn(*pill) & ~usual) != 0;
  const auto is_finite = [&](size_t index) { return IsKnownFinite(evidence->graph[index]); };
  // A derivative that only passed a bad gradient on may yet make one itself.
  if (is_news && !std::ranges::all_of(given, is_finite)) return std::nullopt;
  if (history != nullptr) history->Note(*pill);
  if (!is_news) return std::nullopt;
  if (question == kDerivative) return CauseInDerivative(*this);

  Blame& blame = *evidence->blame;
  std::optional<Cause> cause = question == kHidden
                                   ? blame.CauseThatReachesGradients(evidence->graph, result)
                                   : blame.CauseOf(evidence->graph, result, is_recorded, is_loss);
  if (cause && hidden_by != nullptr) cause->hidden_by = hidden_by->name;
  if (cause && cause->op.empty() && cause->candidates.empty()) {
    for (const TensorName& module : unread_modules) cause->candidates.push_back({*module, {}});
  }
  return cause;
}

std::shared_ptr<Search> Search::InReplay(Replay& replay) const {
  auto again = std::make_shared<Search>(*this);
  again->reading = replay.Of(reading);
  if (history != nullptr) again->usual = history->usual();
  if (evidence != nullptr) again->evidence = replay.Of(*evidence);
  if (derivative != nullptr) again->derivative = std::make_shared<OpGraph>(replay.Of(*derivative));
  return again;
}

}  // namespace healthpill::recorder
