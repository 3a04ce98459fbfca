#include "bench/plain_read.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/plain_read.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace healthpill::bench::HWY_NAMESPACE {

namespace {

uint64_t OrAll(Slice bytes) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<uint64_t> d;
  const auto* words = reinterpret_cast<const uint64_t*>(bytes.data());
  auto all = hn::Zero(d);
#pragma GCC unroll 4
  for (size_t i = 0; i < bytes.size() / sizeof(uint64_t); i += hn::Lanes(d)) {
    all = hn::Or(all, hn::LoadU(d, words + i));
  }
  return hn::GetLane(hn::SumOfLanes(d, all));
}

}  // namespace
}  // namespace healthpill::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace healthpill::bench {

HWY_EXPORT(OrAll);

uint64_t PlainRead(Slice bytes) { return HWY_DYNAMIC_DISPATCH(OrAll)(bytes); }

}  // namespace healthpill::bench
#endif
