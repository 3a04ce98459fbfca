// One record as a line of output.
#pragma once

#include <string>

#include "service/store/record.h"

namespace healthpill::cli {

std::string CsvHeader();
std::string CsvRow(const Attempt& attempt, const Step& step, const Record& record);

// The columns for a record's summary, to which the caller adds those that say whose it is.
std::string SummaryHeader();
std::string SummaryColumns(const Summary& summary, bool colour);

}  // namespace healthpill::cli
