#include "service/cli/replay.h"

#include <fmt/format.h>
#include <unistd.h>

#include <optional>
#include <ranges>
#include <vector>

#include "kernels/status_macros.h"
#include "service/cli/child.h"
#include "service/cli/stores.h"
#include "service/diagnosis/diagnosis.h"
#include "service/model/trainer_facts.h"

namespace healthpill::cli {
namespace {

struct SavedUnit {
  std::string path;
  std::string python;
};

// That of the run's failure. A run that has none may have dropped updates, and the latest counts.
absl::StatusOr<SavedUnit> FindSavedUnit(const ReplayOptions& options, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(const OpenedRun run, OpenRun(options.store, options.run, terminal));
  HP_ASSIGN_OR_RETURN(const diagnosis::Diagnosis diagnosis,
                      diagnosis::Diagnose(*run.reader, run.attempts, std::nullopt));
  HP_ASSIGN_OR_RETURN(const auto facts, run.reader->Facts(run.attempts));
  const std::optional<diagnosis::Origin>& origin = diagnosis.origin;
  std::optional<std::pair<int64_t, SavedUnit>> latest;
  for (const std::vector<Fact>& of_attempt : facts) {
    const TrainerFacts trainer = TrainerFacts::From(of_attempt);
    for (const auto& [step, path] : trainer.saved_units) {
      const bool counts = origin ? path == origin->saved_unit : !latest || step >= latest->first;
      if (counts) latest = {step, {path, trainer.python}};
    }
  }
  if (latest) return latest->second;
  if (!origin) {
    return absl::NotFoundError(
        fmt::format("run {:?} has no failure, so there is nothing to replay", diagnosis.run));
  }
  return absl::NotFoundError(fmt::format(
      "nothing was saved of step {} of run {:?}. A PyTorch trainer that has a logdir, and a "
      "save_bytes above 0, saves the op or block that first made a NaN or an Inf",
      origin->step.number, diagnosis.run));
}

}  // namespace

absl::StatusOr<int> Replay(const ReplayOptions& options, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(const SavedUnit unit, FindSavedUnit(options, terminal));
  // The trainer's own has its libraries. The logdir may have been copied to another machine.
  const std::string python = ::access(unit.python.c_str(), X_OK) == 0 ? unit.python : "python3";
  std::vector<std::string> command = {python, "-m", "healthpill._replay", "--format",
                                      options.format};
  if (!options.script.empty()) command.push_back("--script=" + options.script.string());
  command.insert(command.end(), {"--", unit.path});
  HP_ASSIGN_OR_RETURN(const int wait_status, RunChild(std::move(command), {}));
  return EndLikeChild(wait_status);
}

}  // namespace healthpill::cli
