// Shields arithmetic from the calling thread's flush-to-zero mode.
#pragma once

#include <cstdint>

namespace healthpill {

// While it lives, this thread computes with denormals. Frameworks often turn them off for speed.
class KeepDenormals {
 public:
  KeepDenormals();
  ~KeepDenormals();
  KeepDenormals(const KeepDenormals&) = delete;
  KeepDenormals& operator=(const KeepDenormals&) = delete;

 private:
  uint32_t saved_mode_;
};

}  // namespace healthpill
