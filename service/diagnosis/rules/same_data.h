// Data-parallel ranks that get the same inputs.
#pragma once

#include <set>

#include "service/diagnosis/rules/job.h"
#include "service/rules/repeated_batch.h"

namespace healthpill::diagnosis {

class SameData {
 public:
  static constexpr std::string_view kKind = "same_data";
  using ListedBefore = rules::RepeatedBatch;

  static std::vector<Warning> OnJob(const Job& job) {
    std::vector<Warning> warnings;
    for (const auto& [rank, batches] : job.batches) {
      for (const auto& [other, its_batches] : job.batches) {
        if (other == rank) break;
        const Record* input = SharedInput(batches, its_batches);
        if (input == nullptr || !AreReplicas(job, other, rank)) continue;
        warnings.push_back(Replica{rank, *input}.Warn(fmt::format(
            "is the same as on rank {}, in each of the last steps, so the ranks do the "
            "same work. Give each its own part of the data, as a DistributedSampler does",
            other)));
        break;
      }
    }
    return warnings;
  }

 private:
  static constexpr size_t kFewestBatches = 3;

  // The first input of the first step that both have, if all their batches agree and these vary.
  static const Record* SharedInput(const Job::Batches& batches, const Job::Batches& others) {
    const Record* input = nullptr;
    std::set<uint64_t> signatures;
    for (const auto& [iteration, batch] : batches) {
      const auto other = others.find(iteration);
      if (other == others.end()) continue;
      if (other->second.signature != batch.signature) return nullptr;
      if (input == nullptr) input = &batch.first_input;
      signatures.insert(batch.signature);
    }
    return signatures.size() >= kFewestBatches ? input : nullptr;
  }

  // Ranks that split a model's tensors or layers between them are meant to share their inputs.
  static bool AreReplicas(const Job& job, int64_t a, int64_t b) {
    bool has_weights = false;
    for (const auto& [tensor, iterations] : job.first) {
      const auto [first, second] = BothOf(iterations.begin()->second, a, b);
      const Record* either = first != nullptr ? first : second;
      if (either == nullptr || !IsParameter(*either)) continue;
      if (first == nullptr || second == nullptr) return false;
      has_weights = true;
      if (!IsUnchanged(*first, *second) && !IsGatheredForUse(job, *first)) return false;
    }
    return has_weights;
  }

  // As under FSDP, where a rank's own gradient is that of the whole weight.
  static bool IsGatheredForUse(const Job& job, const Record& weight) {
    const auto local = job.first.find({weight.tensor, Role::kLocalGradient});
    return weight.shard && (local == job.first.end() ||
                            local->second.begin()->second[0].record.shape == weight.shard->whole);
  }

  static std::pair<const Record*, const Record*> BothOf(const Replicas& replicas, int64_t a,
                                                        int64_t b) {
    const auto of = [&](int64_t rank) -> const Record* {
      const auto found = std::ranges::find(replicas, rank, &Replica::rank);
      return found != replicas.end() ? &found->record : nullptr;
    };
    return {of(a), of(b)};
  }
};

}  // namespace healthpill::diagnosis
