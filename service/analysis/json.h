// A diagnosis, for programs.
#pragma once

#include "service/analysis/diagnosis.h"
#include "service/store/json.h"

namespace healthpill::analysis {

// With the fields that docs/diagnosis.md lists.
Json ToJson(const Diagnosis& diagnosis);

}  // namespace healthpill::analysis
