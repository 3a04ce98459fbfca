// The examination that a GPU must pass before it is trusted with users' tensors.
#pragma once

#include "absl/status/status.h"
#include "kernels/card.h"

namespace healthpill {

// Has an idle card reduce one batch with every dtype, and compares its pills with the CPU's.
absl::Status CheckKnownAnswers(Card& card);

}  // namespace healthpill
