#include "kernels/pill.h"

#include <algorithm>

#include "kernels/cpu/keep_denormals.h"
#include "kernels/tally.h"

namespace healthpill {
namespace {

Tally ToTally(const Pill& pill) {
  const double scale = ScaleFor(pill.min, pill.max);
  return {.nan = pill.nan,
          .neg_inf = pill.neg_inf,
          .negative = pill.negative,
          .zero = pill.zero,
          .positive = pill.positive,
          .pos_inf = pill.pos_inf,
          .min = pill.min,
          .max = pill.max,
          .mean = {pill.mean * scale, 0},
          .variance = pill.variance * scale * scale};
}

}  // namespace

Pill ToPill(const Tally& tally) {
  Pill pill{.count = tally.nan + tally.neg_inf + tally.finite() + tally.pos_inf,
            .nan = tally.nan,
            .neg_inf = tally.neg_inf,
            .negative = tally.negative,
            .zero = tally.zero,
            .positive = tally.positive,
            .pos_inf = tally.pos_inf};
  if (tally.finite() == 0) return pill;

  const KeepDenormals keep_denormals;
  // Adding zero turns -0.0 into 0.0, so that the order of the values cannot show.
  pill.min = tally.min + 0.0;
  pill.max = tally.max + 0.0;
  pill.mean = std::clamp(tally.mean.high / tally.scale(), pill.min, pill.max) + 0.0;
  pill.variance = tally.variance / tally.scale() / tally.scale();
  return pill;
}

Pill Merge(const Pill& a, const Pill& b) {
  const KeepDenormals keep_denormals;
  return ToPill(Merge(ToTally(a), ToTally(b)));
}

}  // namespace healthpill
