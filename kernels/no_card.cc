// Stands in for cuda/ in a build without the CUDA toolkit.
#include "kernels/card.h"

namespace healthpill {

absl::StatusOr<std::vector<std::string>> Card::Names() {
  return absl::NotFoundError("this build has no CUDA code");
}

absl::StatusOr<std::unique_ptr<Card>> Card::Open(int /*index*/, MemoryBudget /*budget*/) {
  return Names().status();
}

}  // namespace healthpill
