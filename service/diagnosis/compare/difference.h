// How far apart two sightings of a tensor are.
#pragma once

#include "service/model/record.h"

namespace healthpill::diagnosis {

struct Leniency {
  // Whether only the values' sizes count, and not their type or the counts of their signs.
  bool is_approximate = false;
  // Whether the sums were taken in another order, which changes the last digits of the moments.
  bool was_summed_differently = false;
  // A tensor with a smaller RMS is taken to be this large, since rounding may be all that it holds.
  double least_scale = 0;
};

// The most by which the mean or the deviation differs, as a share of the RMS, or the least or the
// greatest value, as a share of the magnitude. It is 0 only if nothing that counts differs, and
// infinite if the shapes or the counts of non-finite values do.
double Difference(const Record& a, const Record& b, const Leniency& leniency);

}  // namespace healthpill::diagnosis
