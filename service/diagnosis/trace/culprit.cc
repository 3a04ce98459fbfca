#include "service/diagnosis/trace/culprit.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "kernels/status_macros.h"
#include "service/diagnosis/trace/reason.h"

namespace healthpill::diagnosis {
namespace {

// Damage runs from the forward pass through a rank's own gradients and the averaged ones into
// state.
int PhaseOf(const Suspect& suspect) {
  const Role role = suspect.record->role;
  return IsState(role) ? 3 : role == Role::kGradient ? 2 : role == Role::kLocalGradient ? 1 : 0;
}

bool HasReason(const Suspect& suspect) {
  const Cause* cause = suspect.snapshot().CauseOf(*suspect.record);
  return cause != nullptr && !ReasonFor(*cause, /*is_in_loss=*/false).why.empty();
}

// Clocks differ between ranks, so they play no part. Data comes after other causes in the forward
// pass, since a later stage of a pipeline reads an earlier stage's output as its data. Where a
// collective that no trainer saw has spoiled one tensor on all ranks, a reason marks the culprit.
auto Precedence(const Suspect& suspect) {
  return std::tuple(suspect.snapshot().step().iteration, suspect.came_from_another_rank,
                    PhaseOf(suspect), suspect.snapshot().OpHas(*suspect.record, op::kReadsData),
                    suspect.place, !suspect.has_reason, suspect.rank->detector.attempt().rank);
}

// Orders are comparable only among ranks that read the same tensors, as in light steps they do not.
void FindPlaces(std::span<Suspect> suspects) {
  std::map<std::pair<std::string_view, Role>, bool> known;
  const auto is_unread_somewhere = [&](const Record& record) {
    const auto [entry, is_new] = known.try_emplace({record.tensor, record.role});
    if (!is_new) return entry->second;
    return entry->second = std::ranges::any_of(suspects, [&](const Suspect& other) {
             const Snapshot& step = other.snapshot();
             return step.is_light() && step.NodeOf(record) != nullptr &&
                    step.Nearest(record.tensor, record.role) == nullptr;
           });
  };
  for (Suspect& suspect : suspects) {
    suspect.place = suspect.record->order;
    for (const Record& record : suspect.snapshot().records()) {
      if (record.order < suspect.record->order && is_unread_somewhere(record)) --suspect.place;
    }
  }
}

// The activations of a rank in the step before its failure, whose pills are all distinct, or else
// in the step of the failure.
struct Stage {
  Suspect* suspect;
  std::vector<Record> inputs;
  std::vector<Record> outputs;
};

absl::StatusOr<Stage> LoadStage(store::Reader& reader, Suspect& suspect) {
  const Detector& detector = suspect.rank->detector;
  const size_t index = detector.IndexOf(suspect.snapshot().step().number);
  const int64_t step = detector.steps()[index > 0 ? index - 1 : 0].number;
  HP_ASSIGN_OR_RETURN(std::vector<Record> records, reader.Records(detector.attempt(), step));
  Stage stage{&suspect};
  const std::string first = suspect.snapshot().records().front().tensor;
  for (Record& record : records) {
    if (record.role != Role::kActivation || Magnitude(record.summary) == 0) continue;
    // Without an outline, the step's first tensor is taken for its input.
    const bool is_input = suspect.snapshot().OpHas(record, op::kReadsData) ||
                          (suspect.snapshot().NodeOf(record) == nullptr && record.tensor == first);
    const auto is_same = [&](const Record& input) { return IsUnchanged(input, record); };
    // Replicas may get the same data, and a module may return its input.
    if (is_input || std::ranges::none_of(stage.inputs, is_same)) {
      (is_input ? stage.inputs : stage.outputs).push_back(std::move(record));
    }
  }
  return stage;
}

// Two ranks are neighbouring stages of a pipeline if one's output has the very pill of the other's
// input. A bad value then travels forward between them, and a bad gradient backward.
void MarkHandover(const Stage& sender, const Stage& receiver) {
  for (const Record& input : receiver.inputs) {
    for (const Record& output : sender.outputs) {
      if (!IsUnchanged(input, output)) continue;
      Suspect& from = *sender.suspect;
      Suspect& to = *receiver.suspect;
      const Record* received = to.snapshot().NewlyBad(input.tensor, Role::kActivation, 0);
      if (PhaseOf(from) != 0) {
        from.came_from_another_rank |= from.record->tensor == output.tensor;
      } else if (received != nullptr && from.snapshot().NewlyBad(output.tensor) != nullptr) {
        to.came_from_another_rank |= received->order <= to.record->order;
      }
    }
  }
}

}  // namespace

absl::StatusOr<std::vector<Suspect>> FindSuspects(store::Reader& reader,
                                                  const std::deque<Rank>& ranks) {
  std::vector<Suspect> suspects;
  for (const Rank& rank : ranks) {
    if (rank.failure == nullptr) continue;
    const Record* origin = rank.failure->origins[0];
    Suspect& suspect = suspects.emplace_back(&rank, origin);
    suspect.came_from_another_rank =
        suspect.snapshot().OpHas(*origin, op::kIsCollective) || CameByCollective(suspect);
    suspect.has_reason = HasReason(suspect);
  }
  if (suspects.empty()) return suspects;
  FindPlaces(suspects);
  std::ranges::sort(suspects, {}, Precedence);

  constexpr size_t kMostStages = 64;
  std::vector<Stage> stages;
  for (Suspect& suspect : suspects) {
    if (suspects.size() > 1 && stages.size() < kMostStages &&
        suspect.snapshot().step().iteration == suspects[0].snapshot().step().iteration) {
      HP_ASSIGN_OR_RETURN(stages.emplace_back(), LoadStage(reader, suspect));
    }
  }
  for (const Stage& sender : stages) {
    for (const Stage& receiver : stages) {
      if (&sender != &receiver) MarkHandover(sender, receiver);
    }
  }
  std::ranges::sort(suspects, {}, Precedence);

  const Rank* culprit = suspects[0].rank;
  for (const Record* origin : std::span(culprit->failure->origins).subspan(1)) {
    suspects.push_back({culprit, origin, suspects[0].snapshot().OpHas(*origin, op::kIsCollective)});
  }
  return suspects;
}

bool CameByCollective(const Suspect& suspect) {
  const Cause* cause = suspect.snapshot().CauseOf(*suspect.record);
  if (cause == nullptr) return false;
  const auto is_collective = [](const std::string& name) {
    return (TraitsOfOp(name) & op::kIsCollective) != 0;
  };
  return is_collective(cause->op) ||
         std::ranges::any_of(cause->candidates, is_collective, &Cause::Candidate::op);
}

bool IsVictim(const Suspect& suspect) {
  const Record& record = *suspect.record;
  const Record* own = suspect.snapshot().Nearest(record.tensor, Role::kLocalGradient, record.order);
  const Cause* cause = suspect.snapshot().CauseOf(record);
  const bool was_clipped = cause != nullptr && !cause->tensor.empty() && cause->blames_an_op();
  return record.role == Role::kGradient && own != nullptr && !HasNonFinite(own->summary) &&
         !was_clipped;
}

bool IsIndependent(const Suspect& suspect, const Suspect& culprit) {
  if (suspect.snapshot().step().iteration != culprit.snapshot().step().iteration ||
      suspect.came_from_another_rank) {
    return false;
  }
  // Without all edges, a collective may be unseen, so only the same fault on another rank counts.
  return suspect.rank == culprit.rank || suspect.snapshot().has_all_edges() ||
         (PhaseOf(suspect) == PhaseOf(culprit) && suspect.record->tensor == culprit.record->tensor);
}

}  // namespace healthpill::diagnosis
