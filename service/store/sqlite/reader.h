// Reads a store in SQLite.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "service/store/reader.h"
#include "service/store/sqlite/database.h"

namespace healthpill::store::sqlite {

absl::StatusOr<std::unique_ptr<Reader>> OpenReader(const std::filesystem::path& file);

// What a query has to select for these to read.
inline constexpr std::string_view kAttemptColumns =
    "run, rank, attempt, sender, named, every, watch, filters_itself, send_every, id, "
    "first_write_us, last_write_us, dropped_steps, dropped_records, gap_records, gap_first_step, "
    "gap_last_step, gap_cause, thinned_steps, thinned_records";
inline constexpr std::string_view kStepColumns =
    "step, iteration, global_step, graph, ended, skipped, filtered, records, bad_records, pattern";
StoredAttempt ReadAttempt(Row row);
StoredStep ReadStep(Row row);

}  // namespace healthpill::store::sqlite
