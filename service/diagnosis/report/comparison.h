// A comparison in words.
#pragma once

#include "service/diagnosis/compare/comparison.h"
#include "service/diagnosis/report/report.h"

namespace healthpill::diagnosis {

Report MakeReport(const Comparison& comparison);

}  // namespace healthpill::diagnosis
