// Reads what a resumed trainer is told of its earlier attempts.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "service/rules/rule_set.h"

namespace healthpill::recorder {

// Takes an encoded healthpill.v1.EarlierSteps.
absl::StatusOr<rules::EarlierSteps> DecodeEarlierSteps(std::string_view message);

}  // namespace healthpill::recorder
