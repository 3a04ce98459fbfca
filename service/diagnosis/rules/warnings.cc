#include "service/diagnosis/rules/warnings.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

#include "kernels/status_macros.h"
#include "service/diagnosis/rules/format1.h"
#include "service/diagnosis/rules/table.h"
#include "service/diagnosis/trace/movers.h"
#include "service/model/loss/divergence.h"
#include "service/model/trainer_facts.h"

namespace healthpill::diagnosis {
namespace {

constexpr size_t kMostEvents = 5;
constexpr int64_t kStepsOfOneEvent = 8;

// Takes the divergences out of a rank's findings. A restarted server does not end them. One that is
// not confirmed counts only if the trainer got no further.
void TakeDivergences(const RankSteps& rank, std::vector<Finding>& findings,
                     std::span<const Fact> facts, bool has_failed, std::vector<Warning>& lasting,
                     std::vector<Warning>& past) {
  const int64_t last_step = rank.training.back().number;
  for (const Finding& finding : findings) {
    if (finding.kind != Divergence::kKind || finding.first_step > last_step) continue;
    const bool lasts = !has_failed && finding.last_step.value_or(INT64_MAX) > last_step;
    const bool is_last_word =
        lasts && !finding.last_step && TrainerFacts::From(facts).state != TrainerState::kRunning;
    if (!finding.is_confirmed && !is_last_word) continue;
    Warning& warning = (lasts ? lasting : past).emplace_back(finding, rank.attempt->rank);
    if (lasts) continue;
    warning.kind = LossSpike::kKind;
    warning.order = -1;  // It tells more than the leap with which it began.
  }
  std::erase_if(findings, [](const Finding& each) { return each.kind == Divergence::kKind; });
}

// A rank's findings as they stood after the last of its steps to report on.
void AddFindings(const RankSteps& rank, std::vector<Finding> findings, std::span<const Fact> facts,
                 std::vector<Warning>& warnings) {
  for (Finding& finding : findings) {
    // A server that stops leaves its findings open.
    const auto restart = std::ranges::find_if(facts, [&](const Fact& fact) {
      return fact.kind == Fact::kCheckedFrom && fact.step > finding.found_step;
    });
    if (!finding.last_step && restart != facts.end()) finding.last_step = restart->step - 1;
    if (finding.last_step >= rank.training.back().number && finding.last_step != finding.first_step)
      finding.last_step.reset();
    // A probe is sent also of a step that is held back.
    const bool is_of_training =
        rank.attempt->send_every > 1
            ? finding.found_step <= rank.training.back().number
            : std::ranges::binary_search(rank.training, finding.found_step, {}, &Step::number);
    if ((finding.is_confirmed || !finding.last_step) && is_of_training) {
      warnings.push_back({std::move(finding), rank.attempt->rank});
    }
  }
}

// What was confirmed in the steps that the ranks went on from. What still holds is found again.
absl::Status AddPastFindings(store::Reader& reader, std::span<const RankSteps> ranks,
                             std::vector<Warning>& warnings) {
  std::vector<store::StoredAttempt> attempts;
  std::vector<store::Interval> steps;
  for (const Segment& segment :
       ranks | std::views::transform(&RankSteps::past) | std::views::join) {
    attempts.push_back(segment.attempt);
    steps.push_back(segment.steps);
  }
  if (attempts.empty()) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(auto findings, reader.Findings(attempts, INT64_MAX));
  for (size_t i = 0; i < attempts.size(); ++i) {
    for (Finding& finding : findings[i]) {
      if (!finding.is_confirmed || !steps[i].contains(finding.found_step)) continue;
      const bool was_cut_short = finding.last_step.value_or(INT64_MAX) > steps[i].last;
      if (was_cut_short) finding.last_step = steps[i].last;
      if (finding.kind == Divergence::kKind) {
        if (was_cut_short) continue;
        finding.kind = LossSpike::kKind;
      }
      warnings.push_back({std::move(finding), attempts[i].rank});
    }
  }
  return absl::OkStatus();
}

// Adds the first of some warnings, with a count of the other tensors and ranks among them.
void AddGroup(std::string_view kind, const std::vector<Warning>& alike,
              std::vector<Warning>& report) {
  if (alike.empty()) return;
  std::set<std::tuple<int64_t, std::string_view, Role>> subjects;
  for (const Warning& each : alike) subjects.emplace(each.rank, each.tensor, each.role);
  report.push_back(alike[0]);
  report.back().kind = kind;
  report.back().others = std::ssize(subjects) - 1;
}

// For each step with spikes, the first tensor, and the first gradient too: that is the one to clip.
// A spike of the loss takes in those of the next few steps, as it reaches other ranks. Of many
// groups, the first and the latest are listed.
void AddEvents(std::string_view kind, const Job& job, std::vector<Warning> events,
               std::vector<Warning>& report) {
  const auto iteration_of = [&](const Warning& each) {
    return RankOf(job.ranks, each.rank).IterationOf(each.first_step);
  };
  std::ranges::stable_sort(
      events, {}, [&](const Warning& each) { return std::pair(iteration_of(each), each.order); });
  std::map<std::pair<int64_t, bool>, std::vector<Warning>> groups;
  for (Warning& event : events) {
    std::pair key(iteration_of(event), IsGradient(event.role));
    if (kind == LossSpike::kKind && !groups.empty() &&
        key.first <= groups.rbegin()->first.first + kStepsOfOneEvent) {
      key = groups.rbegin()->first;
    }
    groups[key].push_back(std::move(event));
  }
  while (groups.size() > kMostEvents) groups.erase(std::next(groups.begin()));
  for (const auto& [key, group] : groups) AddGroup(kind, group, report);
}

template <class Rule>
void AddRule(const Job& job, std::vector<Warning>& report) {
  if constexpr (requires { Rule::OnJob(job); }) {
    AddGroup(Rule::kKind, Rule::OnJob(job), report);
  } else if (std::ranges::count(report, Rule::kKind, &Warning::kind) == 0) {
    std::vector<Warning> found;
    std::ranges::copy_if(job.stored, std::back_inserter(found),
                         [](const Warning& each) { return each.kind == Rule::kKind; });
    if constexpr (FindsEvents<Rule>) {
      AddEvents(Rule::kKind, job, std::move(found), report);
    } else {
      std::ranges::stable_sort(found, {}, [](const Warning& each) {
        return std::tuple(!each.is_confirmed, each.last_step.has_value(), each.rank, each.order);
      });
      AddGroup(Rule::kKind, found, report);
    }
  }
}

// A cause begins no later than its effect, give or take a few steps. An event's effects soon
// follow.
bool Explains(const Warning& cause, const Warning& effect) {
  bool explains = false;
  ForEachRule(Rules(), [&]<class Rule>(const Rule&) {
    if constexpr (requires { Rule::kExplains; }) {
      explains |= Rule::kKind == cause.kind && std::ranges::count(Rule::kExplains, effect.kind) > 0;
    }
  });
  const double delay =
      static_cast<double>(effect.first_step) - static_cast<double>(cause.first_step);
  const bool is_event = cause.kind == LossSpike::kKind;
  return explains && delay >= -kStepsOfOneEvent && (!is_event || delay <= kStepsOfOneEvent);
}

// Puts each effect after the first warning that explains it, and counts its repeats.
std::vector<Warning> GroupByCause(std::vector<Warning> warnings) {
  std::vector<std::vector<Warning>> groups;
  for (Warning& warning : warnings) {
    auto group = std::ranges::find_if(groups, [&](const std::vector<Warning>& each) {
      return std::ranges::any_of(each,
                                 [&](const Warning& cause) { return Explains(cause, warning); });
    });
    if (group == groups.end()) {
      groups.push_back({std::move(warning)});
      continue;
    }
    warning.cause = group->front().kind;
    const auto alike = std::ranges::find_if(*group, [&](const Warning& each) {
      return each.kind == warning.kind && IsGradient(each.role) == IsGradient(warning.role);
    });
    if (alike == group->end()) {
      group->push_back(std::move(warning));
    } else {
      alike->others += 1 + warning.others;
    }
  }
  const auto joined = groups | std::views::join;
  return {joined.begin(), joined.end()};
}

// A spike of the loss is laid to the first tensor that moved with it.
absl::Status NameFirstMover(store::Reader& reader, const RankSteps& rank, Warning& spike) {
  const bool is_of_loss = !IsGradient(spike.role);
  const auto segment = std::ranges::find_if(
      rank.past, [&](const Segment& each) { return each.steps.contains(spike.first_step); });
  const bool is_past = segment != rank.past.end();
  std::vector<store::StoredStep> past_steps;
  if (is_past) {
    HP_ASSIGN_OR_RETURN(past_steps, reader.Steps(segment->attempt, segment->steps));
  }
  HP_ASSIGN_OR_RETURN(const Movers movers,
                      FindMovers(reader, is_past ? segment->attempt : *rank.attempt,
                                 is_past ? past_steps : rank.training, spike.first_step,
                                 is_of_loss ? spike.tensor : ""));
  spike.role = Role::kActivation;
  const auto first = std::ranges::find_if(movers.list, [&](const Mover& mover) {
    return movers.are_sudden || mover.first.tensor == spike.tensor;
  });
  if (first == movers.list.end() || first->first.tensor == spike.tensor) {
    if (!is_of_loss) spike.evidence = "has gradients whose norm " + spike.evidence;
    return absl::OkStatus();
  }
  spike.tensor = first->first.tensor;
  spike.role = first->first.role;
  spike.evidence =
      fmt::format("moved first, from {}{:.3g} to {:.3g}, and {} {}{}",
                  std::get<Pill>(first->first.summary).count == 1 ? "" : "an RMS of ",
                  first->before, first->after, is_of_loss ? "the loss" : "the gradients' norm",
                  spike.evidence, first->is_data ? ". Look at that batch" : "");
  return absl::OkStatus();
}

}  // namespace

int64_t RankSteps::IterationOf(int64_t step) const {
  if (!past.empty() && step < training[0].number) return step;
  const auto found = std::ranges::lower_bound(training, step, {}, &Step::number);
  return (found != training.end() ? *found : training.back()).iteration;
}

const RankSteps& RankOf(std::span<const RankSteps> ranks, int64_t rank) {
  return *std::ranges::lower_bound(ranks, rank, {},
                                   [](const RankSteps& each) { return each.attempt->rank; });
}

absl::StatusOr<Warnings> FindWarnings(store::Reader& reader, std::span<const RankSteps> ranks,
                                      bool has_failed) {
  Warnings warnings;
  if (ranks.empty()) return warnings;
  std::vector<store::StoredAttempt> attempts;
  int64_t since = INT64_MAX;
  for (const RankSteps& rank : ranks) {
    attempts.push_back(*rank.attempt);
    since = std::min(since, rank.training.back().number);
  }
  HP_ASSIGN_OR_RETURN(auto findings, reader.Findings(attempts, since));
  HP_ASSIGN_OR_RETURN(const auto facts, reader.Facts(attempts));
  HP_ASSIGN_OR_RETURN(warnings.ranks_without_trends,
                      AddFormat1Findings(reader, ranks, facts, findings));
  std::vector<Warning> stored;
  for (size_t i = 0; i < ranks.size(); ++i) {
    TakeDivergences(ranks[i], findings[i], facts[i], has_failed, warnings.divergences, stored);
    AddFindings(ranks[i], std::move(findings[i]), facts[i], stored);
  }
  HP_RETURN_IF_ERROR(AddPastFindings(reader, ranks, stored));
  if (!warnings.divergences.empty()) {
    // What began after the loss rose says nothing of why it did.
    const int64_t rise =
        std::ranges::min(warnings.divergences, {}, &Warning::first_step).first_step;
    std::erase_if(stored, [&](const Warning& each) { return each.first_step - 1 > rise; });
  }

  HP_ASSIGN_OR_RETURN(Job job, LoadJob(reader, ranks));
  job.stored = stored;
  ForEachRule(Rules(), [&]<class Rule>(const Rule&) { AddRule<Rule>(job, warnings.list); });
  for (Warning& warning : warnings.list) {
    if (warning.kind != LossSpike::kKind) continue;
    HP_RETURN_IF_ERROR(NameFirstMover(reader, RankOf(ranks, warning.rank), warning));
  }
  warnings.list = GroupByCause(std::move(warnings.list));
  return warnings;
}

absl::StatusOr<FindingSteps> StepsWithFindings(store::Reader& reader,
                                               const store::StoredAttempt& attempt) {
  HP_ASSIGN_OR_RETURN(const auto findings, reader.Findings({&attempt, 1}, INT64_MAX));
  HP_ASSIGN_OR_RETURN(const auto spikes, reader.Format1Spikes({&attempt, 1}));
  FindingSteps steps;
  for (const Finding& finding : findings[0]) {
    steps.found.insert(finding.found_step);
    if (finding.kind == Divergence::kKind || finding.kind == LossSpike::kKind)
      steps.rises.insert(finding.first_step);
  }
  for (const store::Format1Spike& spike : spikes[0]) steps.found.insert(spike.record.step);
  return steps;
}

}  // namespace healthpill::diagnosis
