#include "service/model/step_counts.h"

#include "service/model/fingerprint.h"

namespace healthpill {

void StepCounts::AddBad(const Record& tensor, Kinds kinds) {
  ++bad_records;
  auto term =
      static_cast<int64_t>(Fingerprint(tensor.tensor, Name(tensor.role), kinds) & kPatternBits);
  if (IsGradient(tensor.role)) term &= ~kBitsWithoutGradients;
  pattern = (pattern + term) & kPatternBits;
}

}  // namespace healthpill
