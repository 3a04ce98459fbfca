// One record as a line of output.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "service/store/record.h"

namespace healthpill::cli {

// The fields that docs/commands.md lists, null where unknown.
nlohmann::ordered_json ToJson(const Attempt& attempt, const Step& step, const Record& record);

// Non-finite numbers, which JSON lacks, become "NaN", "Infinity" and "-Infinity".
nlohmann::ordered_json JsonNumber(double value);

// On one line, with broken UTF-8 replaced.
std::string Dump(const nlohmann::ordered_json& json);

std::string CsvHeader();
std::string CsvRow(const Attempt& attempt, const Step& step, const Record& record);

// The columns for a record's summary, to which the caller adds those that say whose it is.
std::string SummaryHeader();
std::string SummaryColumns(const Summary& summary, bool colour);

}  // namespace healthpill::cli
