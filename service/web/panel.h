// What the page shows of one tensor: its pill, its history, its neighbours and its source.
#pragma once

#include "absl/status/statusor.h"
#include "service/model/json.h"
#include "service/web/subject.h"

namespace healthpill::web {

absl::StatusOr<Json> TensorPanel(const http::Request& request, const Subject& subject);

}  // namespace healthpill::web
