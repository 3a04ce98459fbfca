// A tensor that is far larger on one rank than on the others.
#pragma once

#include "service/diagnosis/rules/job.h"
#include "service/rules/spike.h"
#include "service/rules/vanished_gradient.h"

namespace healthpill::diagnosis {

struct PeerSpike {
  static constexpr std::string_view kKind = rules::Spike::kKind;
  using ListedBefore = rules::VanishedGradient;

  static std::vector<Warning> OnJob(const Job& job) {
    const auto magnitude = [](const Replica& replica) { return Magnitude(replica.pill()); };
    std::vector<Warning> warnings;
    for (const auto& [tensor, iterations] : job.recent) {
      for (auto [iteration, replicas] : iterations) {
        if (replicas.size() < 2) continue;
        std::ranges::partial_sort(replicas, replicas.begin() + 2, std::greater(), magnitude);
        const Replica& top = replicas[0];
        const double others = magnitude(replicas[1]);
        if (others == 0 || magnitude(top) < kSpikeFactor * others ||
            !IsSpike(top.pill(), *top.record.dtype, IsGradient(top.record.role))) {
          continue;
        }
        const auto is_known = [&](const Warning& known) {
          return known.kind == kKind && known.rank == top.rank &&
                 known.first_step <= top.record.step &&
                 (known.first_step == top.record.step || known.tensor == top.record.tensor);
        };
        if (std::ranges::none_of(job.stored, is_known)) {
          warnings.push_back(
              top.Warn(fmt::format("spiked to {:.3g}, while it was about {:.3g} on the other ranks",
                                   magnitude(top), others)));
        }
        break;
      }
    }
    std::ranges::sort(warnings, {},
                      [](const Warning& each) { return std::pair(each.first_step, each.order); });
    return warnings;
  }
};

}  // namespace healthpill::diagnosis
