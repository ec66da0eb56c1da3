// Between an accumulator and an output type, on any GPU. Rounding is to nearest, ties to even.
#pragma once
#include "common/platform.h"

CKTUNE_INLINE fp32 widen(fp32 value) { return value; }
CKTUNE_INLINE int32 widen(int32 value) { return value; }
CKTUNE_INLINE fp32 widen(bf16 value) { return bit_cast<fp32>(u32{value.bits} << 16); }
CKTUNE_INLINE void narrow(fp32& to, fp32 value) { to = value; }
CKTUNE_INLINE void narrow(int32& to, int32 value) { to = value; }

#if defined(__CUDACC_RTC__)

CKTUNE_INLINE fp32 widen(fp16 value) {
  fp32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

CKTUNE_INLINE void narrow(fp16& to, fp32 value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
}
CKTUNE_INLINE void narrow(bf16& to, fp32 value) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
}

#else

CKTUNE_INLINE fp32 widen(fp16 value) { return bit_cast<_Float16>(value.bits); }
CKTUNE_INLINE void narrow(fp16& to, fp32 value) { to.bits = bit_cast<u16, _Float16>(value); }

// The carry would turn some NaNs into infinities, so they go round it.
CKTUNE_INLINE void narrow(bf16& to, fp32 value) {
  const u32 bits = bit_cast<u32>(value);
  to.bits = (value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

#endif
