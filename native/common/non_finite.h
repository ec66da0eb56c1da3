// Keeping NaNs and infinities out of the outputs that do not depend on them.
//
// Kernels fill the gaps in their operands with zeros. Zero times an infinity or a NaN is NaN, so a
// filler can spoil a sum that it was meant to leave alone. Where that can happen, a kernel checks
// its sums, and recomputes each NaN from the real terms alone. Any other value is already right.
#pragma once
#include "common/platform.h"

CKTUNE_INLINE bool is_nan(float value) { return value != value; }

// Notices an infinity or a NaN with one multiply-add for two values. Two huge finite values may
// raise a false alarm, which only costs time.
struct NonFiniteCheck {
  float total = 0;

  CKTUNE_INLINE void add(float first, float second) { total += first * second; }
  CKTUNE_INLINE bool found() const { return is_nan(total * 0); }
};

// The same value, but the compiler cannot tell. A slow path starts from such values, or it would
// share its arithmetic with the common path, which would then hold the results in registers.
CKTUNE_INLINE u32 opaque(u32 value) {
#if defined(__CUDACC_RTC__)
  asm volatile("" : "+r"(value));
#elif defined(__HIP__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}
