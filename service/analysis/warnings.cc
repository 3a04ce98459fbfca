#include "service/analysis/warnings.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "kernels/status_macros.h"
#include "service/analysis/peers.h"
#include "service/analysis/snapshot.h"
#include "service/analysis/trends.h"

namespace healthpill::analysis {
namespace {

using Steps = std::vector<store::StoredStep>;

constexpr size_t kWindowSteps = 8;
constexpr size_t kMostSpikes = 5;

// Ranks are taken in turn until this many records have been read.
constexpr int64_t kRecordBudget = 300'000;

// Up to kWindowSteps steps, `stride` apart, that end with the last.
Steps LastSteps(const Steps& steps, size_t stride) {
  Steps chosen;
  for (size_t back = 0; back < steps.size() && chosen.size() < kWindowSteps; back += stride) {
    chosen.insert(chosen.begin(), steps[steps.size() - 1 - back]);
  }
  return chosen;
}

// Adds the first of some warnings of one kind, with a count of the rest.
void AddFirst(std::vector<Warning> alike, std::vector<Warning>& warnings) {
  if (alike.empty()) return;
  alike[0].others = std::ssize(alike) - 1;
  warnings.push_back(std::move(alike[0]));
}

// What a rule says of each tensor in a window, in the order of execution.
template <class Rule>
void Apply(std::string_view kind, const RankWindows& rank, const Window& window, Rule rule,
           std::vector<Warning>& found) {
  std::map<int64_t, Warning> by_order;
  for (const auto& [key, history] : window) {
    const Record& last = history.back().record;
    const auto first = rank.first.find(key);
    if (!rank.IsSteady(last)) continue;
    if (const std::optional<std::string> what =
            rule(history, first != rank.first.end() ? &first->second[0].record : nullptr)) {
      by_order[last.order] = {kind, rank.steps->attempt.rank, last.step, last.tensor, *what};
    }
  }
  for (auto& [order, warning] : by_order) found.push_back(std::move(warning));
}

// For each step with spikes, the first tensor, and the first gradient too: that is the one to clip.
absl::StatusOr<std::vector<Warning>> SpikesAgainstHistory(store::Reader& reader,
                                                          const std::vector<RankWindows>& ranks) {
  std::map<std::tuple<int64_t, bool>, std::multimap<int64_t, Warning>>
      groups;  // By iteration, then by order.
  for (const RankWindows& rank : ranks) {
    const Steps& steps = rank.steps->training;
    HP_ASSIGN_OR_RETURN(const std::vector<store::Leap> leaps, reader.Leaps(rank.steps->attempt));
    for (const store::Leap& leap : leaps) {
      const Record& record = leap.record;
      const auto step = std::ranges::lower_bound(steps, record.step, {}, &Step::number);
      const std::optional<std::string> what = Spike(leap);
      if (step == steps.end() || step->number != record.step || !what || !rank.IsSteady(record)) {
        continue;
      }
      groups[{step->iteration, IsGradient(record.role)}].emplace(
          record.order,
          Warning{"spike", rank.steps->attempt.rank, record.step, record.tensor, *what});
    }
  }
  std::vector<Warning> warnings;
  for (auto& [key, group] : groups) {
    if (warnings.size() == kMostSpikes) {
      warnings.erase(warnings.begin() + 1);  // The first and the latest stay.
    }
    warnings.push_back(std::move(group.begin()->second));
    warnings.back().others = std::ssize(group) - 1;
  }
  return warnings;
}

absl::StatusOr<RankWindows> LoadRank(store::Reader& reader, const RankSteps& rank) {
  RankWindows windows{&rank};
  HP_ASSIGN_OR_RETURN(windows.first, LoadWindow(reader, rank.attempt, {rank.training.front()}));
  HP_ASSIGN_OR_RETURN(windows.recent,
                      LoadWindow(reader, rank.attempt, LastSteps(rank.training, 1)));
  for (const auto& [key, history] : windows.first) {
    if (key.second == Role::kWeight && history[0].record.shape) {
      windows.weight_shapes.insert(*history[0].record.shape);
    }
  }
  return windows;
}

}  // namespace

absl::StatusOr<Findings> FindWarnings(store::Reader& reader, const std::vector<RankSteps>& ranks) {
  std::vector<RankWindows> loaded;
  std::vector<Warning> growing;
  std::vector<Warning> vanished;
  std::vector<Warning> frozen;
  int64_t budget = kRecordBudget;
  int64_t ranks_without_trends = 0;
  for (const RankSteps& steps : ranks) {
    if (steps.training.empty()) continue;
    if (budget <= 0) {
      ++ranks_without_trends;
      loaded.push_back({&steps, {}, {}, loaded.back().weight_shapes});
      continue;
    }
    HP_ASSIGN_OR_RETURN(loaded.emplace_back(), LoadRank(reader, steps));
    const RankWindows& rank = loaded.back();
    budget -= steps.training.back().records * (1 + kWindowSteps);

    const auto growth = [&](const History& history, const Record*) {
      return Growth(history, steps.last_iteration - steps.training[0].iteration);
    };
    Apply("growth", rank, rank.recent, growth, growing);
    // Slow growth drowns in the noise between steps, and shows over the second half of the run.
    if (const size_t stride = steps.training.size() / (2 * kWindowSteps);
        stride > 1 && growing.empty()) {
      HP_ASSIGN_OR_RETURN(const Window spaced,
                          LoadWindow(reader, steps.attempt, LastSteps(steps.training, stride)));
      budget -= steps.training.back().records * kWindowSteps;
      Apply("growth", rank, spaced, growth, growing);
    }
    Apply("vanished_gradient", rank, rank.recent, VanishedGradient, vanished);
    // A step that the loss scaler skipped moves no weights.
    const bool skipped_lately =
        !steps.skipped_steps.empty() &&
        steps.skipped_steps.back() >= LastSteps(steps.training, 1)[0].number;
    if (!skipped_lately) Apply("frozen_weight", rank, rank.recent, FrozenWeight, frozen);
  }

  HP_ASSIGN_OR_RETURN(std::vector<Warning> warnings, SpikesAgainstHistory(reader, loaded));
  std::vector<Warning> against_peers = SpikesAgainstPeers(loaded);
  std::erase_if(against_peers, [&](const Warning& spike) {
    return std::ranges::any_of(warnings, [&](const Warning& known) {
      return known.rank == spike.rank && known.step <= spike.step &&
             (known.step == spike.step || known.tensor == spike.tensor);
    });
  });
  AddFirst(std::move(against_peers), warnings);
  AddFirst(std::move(growing), warnings);
  AddFirst(SilentRanks(ranks), warnings);
  AddFirst(std::move(vanished), warnings);
  AddFirst(std::move(frozen), warnings);
  AddFirst(DriftingReplicas(loaded), warnings);
  return Findings{std::move(warnings), ranks_without_trends};
}

}  // namespace healthpill::analysis
