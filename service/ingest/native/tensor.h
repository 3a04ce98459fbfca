// Checks the tensors of the native API, and makes records of them.
#pragma once

#include <array>

#include "absl/status/statusor.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/model/cause.h"
#include "service/model/record.h"
#include "service/rules/rule_set.h"

namespace healthpill::native {

// Step and order are left to the caller, and so is the pill of a tensor that comes as data.
absl::StatusOr<Record> ToRecord(const v1::Tensor& tensor);

// A malformed operand keeps only its name, and what is overlong is cut short.
Cause ToCause(const v1::Cause& sent);

// Nothing if it is of an unknown kind, or has a tensor that is malformed or has no pill.
std::optional<Probe> ToProbe(const v1::Probe& sent);

std::array<Entry, 2> ToEntries(const v1::Divergence& sent);

Finding ToFinding(const v1::Finding& sent);
ToldFailure ToFailure(const v1::Failure& sent);

// The other way. Records without a pill are left out, and so are their devices and times.
v1::EarlierSteps ToMessage(const rules::EarlierSteps& earlier);

}  // namespace healthpill::native
