#include "service/store/step_counts.h"

#include "service/store/fingerprint.h"

namespace healthpill::store {

void StepCounts::AddBad(const Record& tensor, Kinds kinds) {
  ++bad_records;
  auto term =
      static_cast<int64_t>(Fingerprint(tensor.tensor, Name(tensor.role), kinds) & kPatternBits);
  if (IsGradient(tensor.role)) term &= ~kBitsWithoutGradients;
  pattern = (pattern + term) & kPatternBits;
}

}  // namespace healthpill::store
