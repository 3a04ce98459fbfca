#include "service/recorder/triage.h"

#include <algorithm>
#include <utility>

#include "service/model/skipped_steps.h"
#include "service/rules/loss_spike.h"

namespace healthpill::recorder {
namespace {

// A gradient that jumps this high is suspect even in the first steps: its square is close to
// overflowing a float32.
constexpr double kHugeGradient = 1e15;

constexpr size_t kMostNames = size_t{1} << 18;
constexpr size_t kLongestSequence = size_t{1} << 16;  // A step may never end.

}  // namespace

Verdict Triage::Judge(Part& part) {
  if (tensors_.size() > kMostNames) {
    tensors_.clear();
    sequence_.clear();
    place_in_sequence_ = 0;
  }
  Verdict verdict;
  for (const Row& row : part.rows) {
    if (row.pill() != nullptr) JudgeRow(part, row, verdict);
  }
  if (verdict.urgency == Urgency::kTurnedBad) {
    verdict.alarm = Alarm::kFailure;
  } else if (verdict.urgency == Urgency::kSuspect || verdict.has_first_suspicion) {
    verdict.alarm = Alarm::kMinor;
  }
  const std::optional<rules::CheckedStep> checked = checker_.Check(part, verdict.findings);
  if (makes_summaries_) summarizer_.Add(part);
  if (part.ends_step()) EndStep(part, checked, verdict);
  return verdict;
}

Triage::Tensor& Triage::Find(const TensorName& name) {
  if (place_in_sequence_ == kLongestSequence) return tensors_[*name];
  if (place_in_sequence_ == sequence_.size()) sequence_.emplace_back();
  auto& [expected, tensor] = sequence_[place_in_sequence_++];
  if (expected != name) {
    expected = name;
    tensor = &tensors_[*name];
  }
  return *tensor;
}

void Triage::JudgeRow(const Part& part, const Row& row, Verdict& verdict) {
  const auto& reading = std::get<Reading>(row.reading);
  const Pill& pill = row.pill()->known();
  const DType dtype = ParseDType(reading.dtype).value_or(DType::kFloat64);
  const bool is_gradient = IsGradient(row.role);
  Tensor& tensor = Find(row.name);
  History& history = tensor.In(row.role);

  verdict.has_first_suspicion |= has_light_steps_ && RaisesSuspicion(row.role, dtype, pill, tensor);

  const double magnitude = Magnitude(pill);
  const bool is_huge =
      is_gradient && magnitude >= std::max(kHugeGradient, kSpikeFactor * history.peak.magnitude());
  const bool has_spiked =
      history.peak.Note(part.step, dtype, magnitude) && IsSpike(pill, dtype, is_gradient);
  const Kinds kinds = KindsIn(pill);
  if ((kinds & ~history.kinds) != 0) {
    verdict.urgency = Urgency::kTurnedBad;
  } else if (has_spiked || is_huge || (is_gradient && kinds != 0)) {
    verdict.urgency = std::max(verdict.urgency, Urgency::kSuspect);
  }
  history.kinds |= kinds;
}

bool Triage::RaisesSuspicion(Role role, DType dtype, const Pill& pill, Tensor& tensor) const {
  if (IsGradient(role)) tensor.missing_gradient.NoteGradient(ended_steps_);
  const bool is_cut_off = role == Role::kWeight && tensor.missing_gradient.NoteWeight(ended_steps_);
  return tensor.In(role).suspicion.Note(role, dtype, pill) || is_cut_off;
}

void Triage::EndStep(Part& part, const std::optional<rules::CheckedStep>& checked,
                     Verdict& verdict) {
  ++ended_steps_;
  place_in_sequence_ = 0;
  if (makes_summaries_) {
    part.summary_of_step = summarizer_.Finish(part, checked ? &checked->totals : nullptr);
  }
  const auto raise = [&](Urgency urgency, Alarm alarm) {
    verdict.urgency = std::max(verdict.urgency, urgency);
    verdict.alarm = std::max(verdict.alarm, alarm);
  };
  if (part.outcome == Outcome::kHalted) raise(Urgency::kTurnedBad, Alarm::kFailure);
  if (part.outcome == Outcome::kDropped) raise(Urgency::kSuspect, Alarm::kMinor);
  skips_in_a_row_ = part.outcome == Outcome::kSkipped ? skips_in_a_row_ + 1 : 0;
  if (skips_in_a_row_ > 0) {
    raise(Urgency::kSuspect, IsTellingStreak(skips_in_a_row_) ? Alarm::kFailure : Alarm::kMinor);
  }
  if (!checked) return;
  part.trend = {checked->totals.loss.name(), checked->rising_since, checked->divergence};
  if (checked->divergence) raise(Urgency::kHealthy, Alarm::kFailure);
  if (std::ranges::count(verdict.findings, rules::LossSpike::kKind, &Finding::kind) > 0) {
    raise(Urgency::kSuspect, Alarm::kLossSpike);
  }
  const bool was_suspect = std::exchange(was_loss_suspect_, checked->is_loss_suspect);
  if (checked->is_loss_suspect)
    raise(Urgency::kSuspect, was_suspect ? Alarm::kNone : Alarm::kLossRise);
}

}  // namespace healthpill::recorder
