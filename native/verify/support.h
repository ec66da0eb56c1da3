// Number formats and work sharing for the checking kernels. These are written from the formats'
// definitions and share nothing with any kernel under test.
#pragma once
#include "common/platform.h"

// The names of the 4-bit formats. CUDA has an int4 of its own, which is a vector.
namespace four_bit {
struct int4;
struct mxfp4;
}  // namespace four_bit

namespace verify {

using four_bit::int4;
using four_bit::mxfp4;

CKTUNE_INLINE float magnitude(float value) {
#if defined(__CUDACC_RTC__)
  return fabsf(value);
#else
  return __builtin_fabsf(value);
#endif
}

CKTUNE_INLINE float decode(fp32 value) { return value; }
CKTUNE_INLINE float decode(bf16 value) { return bit_cast<float>(u32{value.bits} << 16); }

CKTUNE_INLINE float decode(fp16 value) {
  const u32 exponent = value.bits >> 10 & 31, fraction = value.bits & 1023;
  const u32 size = exponent == 0 ? bit_cast<u32>(fraction * 0x1p-24f)
                                 : (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  return bit_cast<float>(u32{value.bits} >> 15 << 31 | size);
}

CKTUNE_INLINE int32 decode(int32 value) { return value; }
CKTUNE_INLINE float decode(int8 value) { return value; }

// A sign, 7 - kFraction bits of exponent, and kFraction of fraction.
template <int kFraction>
struct Minifloat {
  static constexpr int kBias = (64 >> kFraction) - 1 + kFnuz;

  CKTUNE_INLINE static float power_of_two(int exponent) {
    return bit_cast<float>(u32(127 + exponent) << 23);
  }

  CKTUNE_INLINE static float decode(u8 bits) {
    const int size = bits & 127, exponent = size >> kFraction,
              fraction = size - (exponent << kFraction);
    const float sign = bits & 128 ? -1 : 1;
    if (kFnuz ? bits == 128 : size > (kFraction == 3 ? 126 : 124)) return bit_cast<float>(~0u);
    if (!kFnuz && kFraction == 2 && size == 124) return sign * power_of_two(128);
    const int significand = exponent ? (1 << kFraction) + fraction : fraction;
    return sign * significand * power_of_two(larger(exponent, 1) - kBias - kFraction);
  }

  // The nearest finite value. Ties go to even.
  CKTUNE_INLINE static u8 encode(float value) {
    constexpr int kLargest = kFnuz ? 127 : kFraction == 3 ? 126 : 123;
    const float size = smaller(magnitude(value), decode(kLargest));
    const int exponent = larger(int(bit_cast<u32>(size) >> 23) - 127, 1 - kBias);
    const float steps = size * power_of_two(kFraction - exponent);
    int whole = int(steps);
    if (steps - whole > 0.5f || (steps - whole == 0.5f && whole % 2)) ++whole;
    const int bits = ((exponent + kBias - 1) << kFraction) + whole;
    return bits | (value < 0 && bits ? 128 : 0);
  }
};

CKTUNE_INLINE float decode(fp8 value) { return Minifloat<3>::decode(value.bits); }
CKTUNE_INLINE float decode(bf8 value) { return Minifloat<2>::decode(value.bits); }
CKTUNE_INLINE void encode(fp8& to, float value) { to.bits = Minifloat<3>::encode(value); }
CKTUNE_INLINE void encode(bf8& to, float value) { to.bits = Minifloat<2>::encode(value); }
CKTUNE_INLINE void encode(int8& to, float value) { to = int8(value); }
CKTUNE_INLINE void encode(int32& to, float value) { to = int32(value); }

// For finite values in the type's range. Ties go to even.
CKTUNE_INLINE u32 shift_rounding(u32 bits, int shift) {
  return (bits + (1u << shift) / 2 - 1 + (bits >> shift & 1)) >> shift;
}

CKTUNE_INLINE void encode(fp32& to, float value) { to = value; }
CKTUNE_INLINE void encode(bf16& to, float value) {
  to.bits = shift_rounding(bit_cast<u32>(value), 16);
}

// Adding a half leaves a subnormal's last bit in the last place of an fp32, and so rounds it.
CKTUNE_INLINE void encode(fp16& to, float value) {
  const float size = magnitude(value);
  const u32 bits = size < 0x1p-14f ? bit_cast<u32>(size + 0.5f) - bit_cast<u32>(0.5f)
                                   : shift_rounding(bit_cast<u32>(size) - (112u << 23), 13);
  to.bits = bit_cast<u32>(value) >> 31 << 15 | smaller(bits, 0x7c00u);
}

// The nearest value that the type has.
template <class Element>
CKTUNE_INLINE float rounded_to(float value) {
  if (value != value) return value;
  Element element;
  encode(element, value);
  return decode(element);
}

// A thread's share of `count` items: strided on a GPU, contiguous on a CPU.
struct Share {
  i64 begin, end, step;

  CKTUNE_INLINE explicit Share(i64 count) {
#if !defined(CKTUNE_HOST)
    begin = i64{block_index()} * block_size() + thread_index();
    end = count;
    step = i64{block_count()} * block_size();
#else
    const i64 each = ceil_div(count, host::this_block.count);
    begin = host::this_block.index * each;
    end = smaller(count, begin + each);
    step = 1;
#endif
  }
};

// Calls visit(index, line, position) for this thread's share of lines of `pitch` elements.
template <class Visit>
CKTUNE_INLINE void for_each_element(i64 lines, i64 pitch, Visit visit) {
  const Share share(lines * pitch);
  const i64 whole_lines = share.step / pitch, rest = share.step % pitch;
  i64 line = share.begin / pitch, position = share.begin % pitch;
  for (i64 index = share.begin; index < share.end; index += share.step) {
    visit(index, line, position);
    line += whole_lines, position += rest;
    if (position >= pitch) position -= pitch, ++line;
  }
}

CKTUNE_INLINE void atomic_add(u64* total, u64 value) {
#if defined(__CUDACC_RTC__)
  if (value) atomicAdd(total, value);
#else
  if (value) __atomic_fetch_add(total, value, __ATOMIC_RELAXED);
#endif
}

CKTUNE_INLINE void atomic_max(u64* largest, u64 value) {
#if defined(__CUDACC_RTC__)
  if (value) atomicMax(largest, value);
#else
  u64 seen = 0;
  while (seen < value && !__atomic_compare_exchange_n(largest, &seen, value, false,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace verify
