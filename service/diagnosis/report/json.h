// A diagnosis, for programs.
#pragma once

#include "service/diagnosis/compare/comparison.h"
#include "service/diagnosis/diagnosis.h"
#include "service/model/json.h"

namespace healthpill::diagnosis {

// With the fields that docs/diagnosis.md lists.
Json ToJson(const Diagnosis& diagnosis);
Json ToJson(const Comparison& comparison);

}  // namespace healthpill::diagnosis
