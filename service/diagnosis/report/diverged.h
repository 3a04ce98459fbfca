// The report's sections on a run that has diverged.
#pragma once

#include <vector>

#include "service/diagnosis/report/report.h"

namespace healthpill::diagnosis {

void AddDivergence(const Origin& origin, const DivergedLoss& loss, Report& report);

// The first few, each name only once, and none that moved after the loss.
std::vector<Mover> MoversToShow(const DivergedLoss& loss);

}  // namespace healthpill::diagnosis
