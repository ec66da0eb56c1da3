// From quantised weights to 16-bit elements, in registers. cktune/model/weights.py has the formats.
// Each decoder is made from a group's scale and zero point, and turns eight weights into one
// vector.
#pragma once
#include "common/conversions.h"
#include "common/float8.h"
#include "common/global.h"
#include "common/non_finite.h"
#include "common/reflection.h"

#if defined(CKTUNE_QUANTISED_WEIGHTS)

namespace tile {

// Each hexadecimal digit of kOrder picks one byte of the result from the eight of `low` and `high`.
template <u32 kOrder>
CKTUNE_INLINE u32 permute_bytes(u32 low, u32 high) {
#if defined(CKTUNE_AMD)
  constexpr u32 kBytes =
      (kOrder & 0xf) | (kOrder & 0xf0) << 4 | (kOrder & 0xf00) << 8 | (kOrder & 0xf000) << 12;
  return __builtin_amdgcn_perm(high, low, kBytes);
#else
  return __byte_perm(low, high, kOrder);
#endif
}

CKTUNE_INLINE u32 narrow_pair(float first, float second) {
  Pack<Element, 2> pair;
  narrow(pair.at[0], first);
  narrow(pair.at[1], second);
  return bit_cast<u32>(pair);
}

// a * b + c on pairs of elements. AMD has an instruction for it only in fp16.
CKTUNE_INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
#if defined(__CUDACC_RTC__)
  u32 result;
  if constexpr (kSame<Element, fp16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
#elif defined(__HIP__)
  typedef _Float16 Halves __attribute__((vector_size(4)));
  return bit_cast<u32>(bit_cast<Halves>(a) * bit_cast<Halves>(b) + bit_cast<Halves>(c));
#else
  const auto at = [](u32 pair, int i) { return widen(bit_cast<Pack<Element, 2> >(pair).at[i]); };
  return narrow_pair(at(a, 0) * at(b, 0) + at(c, 0), at(a, 1) * at(b, 1) + at(c, 1));
#endif
}

// A nibble in the last places of 1024 in fp16, or of 128 in bf16, is added to that number. So it is
// converted by one OR, and the subtraction of its zero point is exact.
struct Int4PairDecoder {
  using Scale = Element;
  static constexpr u32 kOffset = kSame<Element, fp16> ? 0x64006400 : 0x43004300;
  static constexpr u32 kOnes = kSame<Element, fp16> ? 0x3c003c00 : 0x3f803f80;
  static constexpr u32 kSigns = 0x80008000;

  u32 scales, negated_zeros;

  CKTUNE_INLINE Int4PairDecoder(Scale scale, u32 zero)
      : scales(bit_cast<u16>(scale) * 0x10001u),
        negated_zeros(zero * 0x10001 + (kOffset | kSigns)) {}

  template <u32 kByte>
  CKTUNE_INLINE u32 pair(u32 codes) const {
    const u32 nibbles = permute_bytes<0x4400 + 0x1111 * kByte>(codes, codes >> 4) & 0x000f000f;
    const u32 whole = multiply_add_pairs(nibbles | kOffset, kOnes, negated_zeros);
    return multiply_add_pairs(whole, scales, kSigns);
  }

  CKTUNE_INLINE Words<16> decode(Words<4> eight) const {
    const u32 codes = eight.at[0];
    return {{pair<0>(codes), pair<1>(codes), pair<2>(codes), pair<3>(codes)}};
  }
};

// For bf16 on AMD. The products are exact in fp32.
struct Int4FloatDecoder {
  using Scale = Element;

  float scale, offset;

  CKTUNE_INLINE Int4FloatDecoder(Scale stored, u32 zero)
      : scale(widen(stored)), offset(-float(zero) * scale) {}

  // Unlike narrow(), it need not test for a NaN: one that comes from a bf16 scale cannot carry.
  CKTUNE_INLINE static u32 round_pair(float first, float second) {
#if defined(__gfx950__) && !defined(CKTUNE_EMULATOR)
    return bit_cast<u32>(Pack<__bf16, 2>{{__bf16(first), __bf16(second)}});
#else
    const u32 low = bit_cast<u32>(first), high = bit_cast<u32>(second);
    return permute_bytes<0x7632>(low + 0x7fff + (low >> 16 & 1), high + 0x7fff + (high >> 16 & 1));
#endif
  }

  CKTUNE_INLINE Words<16> decode(Words<4> eight) const {
    // Opaque, so that each byte is converted by one instruction, and not masked again first.
    const u32 even = opaque(eight.at[0] & 0x0f0f0f0f), odd = opaque(eight.at[0] >> 4 & 0x0f0f0f0f);
    Words<16> pairs;
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) {
      pairs.at[i] = round_pair(float(even >> 8 * i & 0xff) * scale + offset,
                               float(odd >> 8 * i & 0xff) * scale + offset);
    }
    return pairs;
  }
};

// A group has only eight magnitudes. They are scaled and rounded once, into a table of their low
// bytes and one of their high bytes, and a byte permutation then looks up four weights at a time.
struct Mxfp4Decoder {
  using Scale = u8;

  u32 low_bytes[2], high_bytes[2];

  CKTUNE_INLINE Mxfp4Decoder(Scale exponent, u32) {
    const u32 bits = exponent == 255 ? 0x7fc00000 : larger(u32{exponent} << 23, 1u << 22);
    const float scale = bit_cast<float>(bits);
    const u32 pairs[4] = {scaled(0, 0.5f, scale), scaled(1, 1.5f, scale), scaled(2, 3, scale),
                          scaled(4, 6, scale)};
    CKTUNE_UNROLL
    for (int i = 0; i < 2; ++i) {
      low_bytes[i] = permute_bytes<0x6420>(pairs[2 * i], pairs[2 * i + 1]);
      high_bytes[i] = permute_bytes<0x7531>(pairs[2 * i], pairs[2 * i + 1]);
    }
  }

  // bf16 holds every such product exactly.
  CKTUNE_INLINE static u32 scaled(float first, float second, float scale) {
    if constexpr (kSame<Element, fp16>) return narrow_pair(first * scale, second * scale);
    return permute_bytes<0x7632>(bit_cast<u32>(first * scale), bit_cast<u32>(second * scale));
  }

  // The four weights in one half of `codes`.
  template <int kHalf>
  CKTUNE_INLINE void look_up(u32* pairs, u32 codes) const {
    constexpr u32 kInOrder = kHalf ? 0x7362 : 0x5140;
#if defined(CKTUNE_AMD)
    const u32 spread = permute_bytes<kInOrder>(codes, codes >> 4), indices = spread & 0x07070707;
    const u32 signs = spread << 4 & 0x80808080;
    const u32 low = __builtin_amdgcn_perm(low_bytes[1], low_bytes[0], indices);
    const u32 high = __builtin_amdgcn_perm(high_bytes[1], high_bytes[0], indices) | signs;
#else
    const u32 indices = codes >> 16 * kHalf & 0x7777;
    const u32 signs = permute_bytes<kInOrder>(codes << 4, codes) & 0x80808080;
    const u32 low = __byte_perm(low_bytes[0], low_bytes[1], indices);
    const u32 high = __byte_perm(high_bytes[0], high_bytes[1], indices) | signs;
#endif
    pairs[0] = permute_bytes<0x5140>(low, high);
    pairs[1] = permute_bytes<0x7362>(low, high);
  }

  CKTUNE_INLINE Words<16> decode(Words<4> eight) const {
    Words<16> pairs;
    look_up<0>(pairs.at, eight.at[0]);
    look_up<1>(pairs.at + 2, eight.at[0]);
    return pairs;
  }
};

struct Fp8Decoder {
  using Scale = float;

  float scale;

  CKTUNE_INLINE Fp8Decoder(Scale scale, u32) : scale(scale) {}

  // The two weights in one half of `codes`.
  template <int kHalf>
  CKTUNE_INLINE u32 pair(u32 codes) const {
#if defined(__CUDACC_RTC__) && CKTUNE_SM >= 89
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(codes >> 16 * kHalf)));
    const float wide[2] = {widen(fp16{u16(halves)}), widen(fp16{u16(halves >> 16)})};
#elif defined(__HIP__) && (defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__))
    const auto wide = __builtin_amdgcn_cvt_pk_f32_fp8(codes, kHalf);
#else
    const float wide[2] = {widen(fp8{u8(codes >> 16 * kHalf)}),
                           widen(fp8{u8(codes >> (16 * kHalf + 8))})};
#endif
    return narrow_pair(wide[0] * scale, wide[1] * scale);
  }

  CKTUNE_INLINE Words<16> decode(Words<8> eight) const {
    return {
        {pair<0>(eight.at[0]), pair<1>(eight.at[0]), pair<0>(eight.at[1]), pair<1>(eight.at[1])}};
  }
};

#if defined(CKTUNE_AMD)
using Int4Decoder = Either<kSame<Element, fp16>, Int4PairDecoder, Int4FloatDecoder>::Type;
#else
using Int4Decoder = Int4PairDecoder;
#endif
using FourBitDecoder = Either<kSame<Weight, four_bit::mxfp4>, Mxfp4Decoder, Int4Decoder>::Type;
using Decoder = Either<kSame<Weight, fp8>, Fp8Decoder, FourBitDecoder>::Type;

}  // namespace tile

#endif
