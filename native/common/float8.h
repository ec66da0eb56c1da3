// Between fp32 and the 8-bit floats, on any device. Rounding is to nearest, ties to even, and
// what is too large becomes the largest finite value.
#pragma once
#include "common/platform.h"

namespace float8 {

// A sign, 7 - kFraction bits of exponent, and kFraction of fraction.
template <int kFraction>
struct Format {
  static constexpr int kBias = (64 >> kFraction) - 1 + kFnuz;
  static constexpr int kShift = 23 - kFraction;
  static constexpr u32 kRebias = u32(127 - kBias) << 23;
  static constexpr u32 kSmallestNormal = kRebias + (1 << 23);
  static constexpr u32 kLargest = kFnuz ? 0x7f : kFraction == 3 ? 0x7e : 0x7b;
  // The fp32 whose last place is the smallest subnormal.
  static constexpr u32 kAligner = kSmallestNormal + (kShift << 23);

  CKTUNE_INLINE static float widen(u8 bits) {
    const u32 size = bits & 0x7f;
    u32 wide = (size << kShift) + kRebias;
    if (size < 1 << kFraction)
      wide = bit_cast<u32>(bit_cast<float>(kAligner + size) - bit_cast<float>(kAligner));
    if (kFnuz ? bits == 0x80 : size > kLargest)
      wide = !kFnuz && kFraction == 2 && size == kLargest + 1 ? 0x7f800000 : 0x7fc00000;
    return bit_cast<float>(wide | u32{bits} >> 7 << 31);
  }

  CKTUNE_INLINE static u8 narrow(float value) {
    const u32 bits = bit_cast<u32>(value), wide = bits & 0x7fffffff;
    if (wide > 0x7f800000) return kFnuz ? 0x80 : 0x7f;
    const u32 subnormal =
        bit_cast<u32>(bit_cast<float>(wide) + bit_cast<float>(kAligner)) - kAligner;
    const u32 normal = (wide - kRebias + (1 << kShift) / 2 - 1 + (wide >> kShift & 1)) >> kShift;
    const u32 size = wide < kSmallestNormal ? subnormal : smaller(normal, kLargest);
    return kFnuz && size == 0 ? 0 : size | bits >> 31 << 7;
  }
};

}  // namespace float8

CKTUNE_INLINE fp32 widen(fp8 value) { return float8::Format<3>::widen(value.bits); }
CKTUNE_INLINE fp32 widen(bf8 value) { return float8::Format<2>::widen(value.bits); }

#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 890

template <class Element>
CKTUNE_INLINE u16 round_float8_pair(fp32 low, fp32 high) {
  u16 pair;
  if constexpr (kSame<Element, fp8>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

CKTUNE_INLINE void narrow(fp8& to, fp32 value) { to.bits = round_float8_pair<fp8>(value, 0); }
CKTUNE_INLINE void narrow(bf8& to, fp32 value) { to.bits = round_float8_pair<bf8>(value, 0); }

#else

CKTUNE_INLINE void narrow(fp8& to, fp32 value) { to.bits = float8::Format<3>::narrow(value); }
CKTUNE_INLINE void narrow(bf8& to, fp32 value) { to.bits = float8::Format<2>::narrow(value); }

template <class Element>
CKTUNE_INLINE u16 round_float8_pair(fp32 low, fp32 high) {
  Element pair[2];
  narrow(pair[0], low);
  narrow(pair[1], high);
  return pair[1].bits << 8 | pair[0].bits;
}

#endif
