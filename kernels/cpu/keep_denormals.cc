#include "kernels/cpu/keep_denormals.h"

#if defined(__x86_64__)
#include <pmmintrin.h>
#elif defined(__aarch64__)
#include <fpu_control.h>
#else
#error "healthpill knows the floating-point control register of x86-64 and AArch64 only"
#endif

namespace healthpill {
namespace {

#if defined(__x86_64__)
constexpr uint32_t kFlushBits = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
uint32_t GetMode() { return _mm_getcsr(); }
void SetMode(uint32_t mode) { _mm_setcsr(mode); }
#else
constexpr uint32_t kFlushBits = 1U << 24;  // FPCR.FZ
uint32_t GetMode() {
  fpu_control_t mode = 0;
  _FPU_GETCW(mode);
  return mode;
}
void SetMode(uint32_t mode) { _FPU_SETCW(mode); }
#endif

}  // namespace

KeepDenormals::KeepDenormals() : saved_mode_(GetMode()) {
  if ((saved_mode_ & kFlushBits) != 0) SetMode(saved_mode_ & ~kFlushBits);
}

KeepDenormals::~KeepDenormals() {
  if ((saved_mode_ & kFlushBits) != 0) SetMode(saved_mode_);
}

}  // namespace healthpill
