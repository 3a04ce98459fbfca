#include "service/ingest/files/importer.h"

#include <fmt/format.h>

#include <utility>

#include "kernels/status_macros.h"
#include "service/diagnosis/rules/checker.h"
#include "service/ingest/files/catalog.h"
#include "service/ingest/native/trainer_registry.h"
#include "service/store/writer.h"

namespace healthpill::files {
namespace {

v1::Trainer Renamed(v1::Trainer trainer, const std::string& run) {
  if (run.empty()) return trainer;
  trainer.set_run(run);
  trainer.set_id(trainer.id() + " as " + run);  // The store may have it under its own name too.
  return trainer;
}

void DropReplacedSummaries(const StepList& listed, v1::Batch& batch) {
  const auto is_replaced = [&](const v1::Step& step) {
    const StepList::Range* range = listed.Find(step.number());
    return step.has_summary() && range != nullptr &&
           (!range->step.is_summary || range->step.ended != native::ToStep(step).ended);
  };
  auto& steps = *batch.mutable_steps();
  steps.erase(std::remove_if(steps.begin(), steps.end(), is_replaced), steps.end());
}

// Fails if a part of the file is left out.
absl::Status Copy(const RankFile& file, Attempt admitted, store::Writer& writer,
                  const std::function<void(uint64_t)>& note_offset) {
  admitted.written_us = {file.attempt.first_write_us, file.attempt.last_write_us};
  const auto attempt = std::make_shared<const Attempt>(std::move(admitted));
  Decoder decoder(file, [&](Entry entry) { writer.Write(attempt, std::move(entry)); });
  std::atomic<uint64_t> cataloged_bytes = 0;
  const std::shared_ptr<const Catalog> catalog =
      file.attempt.runs_rules
          ? Cataloger(std::make_shared<TensorTable>()).Update(file, {}, cataloged_bytes)
          : std::make_shared<Catalog>();  // Other trainers write no summaries.
  decoder.Decode({}, [&](v1::Batch& batch, uint64_t offset, const Piece&) {
    DropReplacedSummaries(catalog->steps, batch);
    note_offset(offset);
  });
  writer.Write(attempt, file.attempt.drops);
  for (const Fact& fact : file.facts) writer.Write(attempt, fact);
  writer.CommitAndWait();  // The rules of a later attempt recall this one's steps.
  if (!decoder.status().ok() || decoder.damage().empty()) return decoder.status();
  return absl::DataLossError(fmt::format("it is damaged at byte {}", decoder.damage()[0]));
}

}  // namespace

absl::StatusOr<std::vector<std::string>> Import(std::span<const RankFile> files,
                                                const std::string& run,
                                                const store::Location& store,
                                                const std::function<void(double)>& progress) {
  if (!run.empty() && files.front().attempt.run != files.back().attempt.run) {
    return absl::InvalidArgumentError("--run names one run, so give the folder of just that one");
  }
  HP_ASSIGN_OR_RETURN(const auto writer,
                      store::Writer::Open(store, {.before_commit = diagnosis::CheckRules(store)}));
  HP_ASSIGN_OR_RETURN(const auto trainers, native::TrainerRegistry::Create("", *writer));
  uint64_t all_bytes = 0;
  for (const RankFile& file : files) all_bytes += file.version.size;
  uint64_t copied_bytes = 0;
  const auto note_offset = [&](uint64_t offset) {
    progress(static_cast<double>(copied_bytes + offset) / static_cast<double>(all_bytes));
  };
  std::vector<std::string> faults;
  for (const RankFile& file : files) {
    HP_ASSIGN_OR_RETURN(const auto attempt, trainers->Admit(Renamed(*file.trainer, run)));
    if (const absl::Status status = Copy(file, *attempt, *writer, note_offset); !status.ok()) {
      faults.push_back(fmt::format("a part of {:?} is left out: {}", file.path.string(),
                                   std::string(status.message())));
    }
    if (writer->losses() > 0) break;
    copied_bytes += file.version.size;
  }
  writer->Close();
  if (writer->losses() == 0 && writer->counts().unsent_bytes == 0) return faults;
  return absl::DataLossError("the store could not take everything; try again when it can");
}

}  // namespace healthpill::files
