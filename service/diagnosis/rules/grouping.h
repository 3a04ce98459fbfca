// Turns many findings into the few lines of a report.
#pragma once

#include <vector>

#include "service/diagnosis/rules/job.h"

namespace healthpill::diagnosis {

// For each rule in the table's order, one warning that stands for those like it. A rule that finds
// events gets a few.
std::vector<Warning> GroupByKind(const Job& job);

// Puts each effect after the first warning that explains it, and counts its repeats.
std::vector<Warning> GroupByCause(std::vector<Warning> warnings);

}  // namespace healthpill::diagnosis
