// Early returns for absl::Status and absl::StatusOr.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define HP_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status hp_status = (expression); !hp_status.ok()) return hp_status; \
  } while (false)

#define HP_ASSIGN_OR_RETURN(target, expression) \
  HP_ASSIGN_OR_RETURN_VIA(HP_JOIN(hp_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define HP_ASSIGN_OR_RETURN_VIA(result, target, expression) \
  auto result = (expression);                               \
  if (!result.ok()) return result.status();                 \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define HP_JOIN(a, b) HP_JOIN_EXPANDED(a, b)
#define HP_JOIN_EXPANDED(a, b) a##b
