#include "service/recorder/retention.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "service/model/skipped_steps.h"
#include "service/recorder/recent_steps.h"
#include "service/recorder/schedule.h"

namespace healthpill::recorder {
namespace {

constexpr int64_t kFewestFirstSteps = 4;  // The rules that compare ranks need a few.

// So many samples are kept each time that the run's length doubles, if a step has up to so many
// rows. Of larger steps there are fewer.
constexpr uint64_t kSamplesInADoubling = 32;
constexpr uint64_t kFewestSamplesInADoubling = 2;
constexpr uint64_t kRowsInASample = 2048;

// An evaluation belongs to the next step, and may have any number of batches.
constexpr int64_t kMostRowsOfEvaluation = 4096;

bool IsOfEvaluation(const Part& part) {
  return !part.rows.empty() && part.rows.front().name->starts_with(kEvaluationPrefix) &&
         part.rows.back().name->starts_with(kEvaluationPrefix);
}

// Visits the parts from the newest. Before each earlier step, `goes_on_to` is asked, with how many
// steps back that lies.
void ForEachBackwards(const auto& parts, auto goes_on_to, auto visit) {
  size_t steps_back = 0;
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
    const bool ends_step = part != parts.rbegin() && (*part)->step != (*std::prev(part))->step;
    if (ends_step && !goes_on_to(++steps_back)) return;
    visit(*part);
  }
}

}  // namespace

Retention::Terms Retention::TermsOf(Alarm alarm) {
  if (alarm == Alarm::kFailure) return {kForFailure, kLongestRunUp, Schedule::kBurstSteps};
  if (alarm == Alarm::kLossRise) return {kForLoss, kLongestRunUp, 2};
  if (alarm == Alarm::kLossSpike) return {kForLoss, 16, 2};
  return {kForMinor, 2, 2};
}

Retention::Parts Retention::Choose(const Recent& recent, Alarm alarm) {
  const Part& part = *recent.back();
  if (std::exchange(step_, part.step) != part.step) BeginStep(part.step);
  // A loss may rise for long before it is high enough for an alarm.
  if (part.ends_step() && part.trend.rising_since == part.step) {
    before_rise_.assign(recent.begin(), recent.end());
  }

  Parts chosen;
  const Terms terms = TermsOf(alarm);
  if (alarm == Alarm::kFailure || (alarm != Alarm::kNone && credit_.at(terms.ration) > 0)) {
    if (alarm == Alarm::kLossRise || part.trend.divergence) AddRunUp(before_rise_, terms, chosen);
    AddRunUp(recent, terms, chosen);
    if (reason_ == Reason::kNone) reason_ = Reason::kAlarm;
    if (terms.aftermath >= aftermath_) {
      aftermath_ = terms.aftermath;
      payer_ = terms.ration;
    }
    is_next_owed_ |= alarm == Alarm::kFailure;
  }
  if (Admit(part)) chosen.push_back(recent.back());
  if (part.ends_step() && !part.trend.rising_since) before_rise_.clear();
  return chosen;
}

Retention::Parts Retention::LastSteps(const Recent& recent) {
  Parts last;
  ForEachBackwards(
      recent, [](size_t steps_back) { return steps_back <= kRunUpSteps; },
      [&](const std::shared_ptr<Part>& part) { last.push_back(part); });
  std::ranges::reverse(last);
  return last;
}

// Spacings are powers of two, so ranks and runs whose steps differ in size still share samples.
bool Retention::IsSample(int64_t step) const {
  const uint64_t samples = std::max(kFewestSamplesInADoubling,
                                    kSamplesInADoubling / (1 + sample_rows_ / kRowsInASample));
  const uint64_t length = step < 0 ? -static_cast<uint64_t>(step) : step;
  return length % std::max<uint64_t>(Schedule::kPeriod, std::bit_floor(length / samples)) == 0;
}

void Retention::BeginStep(int64_t step) {
  if (reason_ == Reason::kSample || first_steps_ == 1) sample_rows_ = training_rows_;
  if (reason_ == Reason::kSample) {
    for (int64_t& credit : credit_) credit += training_rows_ / 2;
  }
  training_rows_ = evaluation_rows_ = 0;
  const bool is_aftermath =
      std::exchange(is_next_owed_, false) || (aftermath_ > 0 && credit_.at(payer_) > 0);
  aftermath_ = std::max<int64_t>(0, aftermath_ - 1);
  if (first_steps_ < kFewestFirstSteps || first_rows_ < kRowsAtFirst) {
    reason_ = Reason::kFirst;
    ++first_steps_;
  } else if (IsSample(step)) {
    reason_ = Reason::kSample;
  } else {
    reason_ = is_aftermath ? Reason::kAlarm : Reason::kNone;
  }
}

// A failure always gets the few steps on which its verdict may rest.
void Retention::AddRunUp(const auto& parts, Terms terms, Parts& chosen) {
  const size_t owed = terms.ration == kForFailure ? kMostBadLossesInARow : 0;
  int64_t& credit = credit_.at(terms.ration);
  const auto first = std::ssize(chosen);
  ForEachBackwards(
      parts,
      [&](size_t steps_back) {
        return steps_back <= owed || (steps_back <= terms.run_up && credit > 0);
      },
      [&](const std::shared_ptr<Part>& part) {
        if (part->is_released) return;
        credit -= std::ssize(part->rows);
        chosen.push_back(part);
      });
  std::reverse(chosen.begin() + first, chosen.end());
}

// Whether the part is kept with its step.
bool Retention::Admit(const Part& part) {
  const int64_t rows = std::ssize(part.rows);
  const bool is_of_evaluation = IsOfEvaluation(part);
  if (reason_ == Reason::kNone ||
      (is_of_evaluation && evaluation_rows_ >= kMostRowsOfEvaluation && !part.ends_step())) {
    return false;
  }
  (is_of_evaluation ? evaluation_rows_ : training_rows_) += rows;
  if (reason_ == Reason::kFirst) first_rows_ += rows;
  if (reason_ == Reason::kAlarm) credit_.at(payer_) -= rows;
  return true;
}

}  // namespace healthpill::recorder
