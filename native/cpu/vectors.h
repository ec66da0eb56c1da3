// Vectors of fp32 in the compiler's own vector extension, so one source serves x86-64 and Arm.
#pragma once
#include "common/float8.h"

namespace cpu {

template <class Element>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * kLanes)));
};
using Vector = VectorOf<float>::Type;
using Words = VectorOf<u32>::Type;
using HalfWords = VectorOf<u16>::Type;

template <class To>
CKTUNE_INLINE To read(const void* from) {
  To value;
  __builtin_memcpy(&value, from, sizeof(To));
  return value;
}

template <class From>
CKTUNE_INLINE void write(void* to, From value) {
  __builtin_memcpy(to, &value, sizeof(From));
}

CKTUNE_INLINE Words extend(HalfWords bits) { return __builtin_convertvector(bits, Words); }
CKTUNE_INLINE HalfWords narrow(Words bits) { return __builtin_convertvector(bits, HalfWords); }

CKTUNE_INLINE Vector load(const fp32* from) { return read<Vector>(from); }
CKTUNE_INLINE void store(fp32* to, Vector value) { write(to, value); }

CKTUNE_INLINE Vector load(const bf16* from) {
  return bit_cast<Vector>(extend(read<HalfWords>(from)) << 16);
}

// Rounds to nearest even. The carry would turn some NaNs into infinities, so they go round it.
CKTUNE_INLINE void store(bf16* to, Vector value) {
  const Words bits = bit_cast<Words>(value);
  const Words rounded = bits + 0x7fff + (bits >> 16 & 1);
  write(to, narrow((value == value ? rounded : bits | 0x400000) >> 16));
}

#if defined(__F16C__)

// The instructions by name: <immintrin.h> alone would double the time to compile a kernel.
CKTUNE_INLINE Vector load(const fp16* from) {
  Vector value;
  asm("vcvtph2ps %1, %0" : "=v"(value) : "v"(read<HalfWords>(from)));
  return value;
}

CKTUNE_INLINE void store(fp16* to, Vector value) {
  HalfWords bits;
  asm("vcvtps2ph $0, %1, %0" : "=v"(bits) : "v"(value));
  write(to, bits);
}

#elif defined(__aarch64__)

CKTUNE_INLINE Vector load(const fp16* from) {
  Vector value;
  asm("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(read<HalfWords>(from)));
  return value;
}

CKTUNE_INLINE void store(fp16* to, Vector value) {
  HalfWords bits;
  asm("fcvtn %0.4h, %1.4s" : "=w"(bits) : "w"(value));
  write(to, bits);
}

#else

// Scaling by 2^112 corrects the exponent's bias, and normalises subnormals on the way.
CKTUNE_INLINE Vector load(const fp16* from) {
  const Words bits = extend(read<HalfWords>(from)), magnitude = (bits & 0x7fff) << 13;
  const Words finite = bit_cast<Words>(bit_cast<Vector>(magnitude) * 0x1p112f);
  const Words wide = magnitude < 0x7c00u << 13 ? finite : magnitude | 0x7f800000;
  return bit_cast<Vector>(wide | (bits & 0x8000) << 16);
}

// Adding one half lines a subnormal result up with the low bits, rounded by the adder.
CKTUNE_INLINE void store(fp16* to, Vector value) {
  const Words bits = bit_cast<Words>(value), magnitude = bits & 0x7fffffff;
  const Words subnormal = bit_cast<Words>(bit_cast<Vector>(magnitude) + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words finite = magnitude < 113u << 23 ? subnormal : normal;
  write(to, narrow((magnitude < 143u << 23 ? finite : special) | (bits >> 16 & 0x8000)));
}

#endif

template <class Float8>
CKTUNE_INLINE Vector load(const Float8* from) {
  Vector value;
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = ::widen(from[lane]);
  return value;
}

template <class Float8>
CKTUNE_INLINE void store(Float8* to, Vector value) {
  for (int lane = 0; lane < kLanes; ++lane) ::narrow(to[lane], value[lane]);
}

CKTUNE_INLINE Vector load(const int8* from) {
  return __builtin_convertvector(read<VectorOf<int8>::Type>(from), Vector);
}

// The first `count` elements, then zeros. Memory beyond them is not touched.
template <class Element>
CKTUNE_INLINE Vector load_first(const Element* from, i64 count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  Element padded[kLanes] = {};
  if (count > 0) __builtin_memcpy(padded, from, count * sizeof(Element));
  return load(padded);
}

template <class Element>
CKTUNE_INLINE void store_first(Element* to, Vector value, i64 count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
  Element padded[kLanes];
  store(padded, value);
  __builtin_memcpy(to, padded, count * sizeof(Element));
}

// Lanes of `a` and `b` in turn, from lane kFrom on.
template <int kFrom, int... kLane>
CKTUNE_INLINE Vector interleave(Vector a, Vector b) {
  if constexpr (sizeof...(kLane) < kLanes) {
    return interleave<kFrom, kLane..., sizeof...(kLane)>(a, b);
  } else {
    return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
  }
}

// Each perfect shuffle rotates the bits of (row, lane) by one, so log2(kLanes) swap the two.
CKTUNE_INLINE void transpose(Vector (&rows)[kLanes]) {
  CKTUNE_UNROLL
  for (int pass = 0; pass < __builtin_ctz(kLanes); ++pass) {
    Vector shuffled[kLanes];
    CKTUNE_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      shuffled[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2]);
      shuffled[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2]);
    }
    CKTUNE_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = shuffled[i];
  }
}

}  // namespace cpu
