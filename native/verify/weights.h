// The reference dequantisation of the weight formats of cktune/model/weights.py. It is written
// from the formats' definitions, one element at a time.
#pragma once
#include "verify/support.h"

namespace verify {

constexpr int kScaleBlock = 128;

// A sign, two bits of exponent with a bias of one, and one bit of fraction.
CKTUNE_INLINE float decode_e2m1(int code) {
  const int exponent = code >> 1 & 3, fraction = code & 1;
  const float size = exponent == 0 ? 0.5f * fraction : (1 + 0.5f * fraction) * (1 << exponent) / 2;
  return code & 8 ? -size : size;
}

// 2^(code - 127), and NaN for 255.
CKTUNE_INLINE float decode_e8m0(u8 code) {
  if (code == 255) return bit_cast<float>(~0u);
  return code == 0 ? 0x1p-127f : bit_cast<float>(u32{code} << 23);
}

// Matrices of [N, K] weights. Format is int4, mxfp4 or fp8, and Activation fp16 or bf16.
// WeightFormat.reference_argument() gives the members.
template <class Format, class Activation>
struct QuantisedWeights {
  const u8* data;
  const void* scales;
  const u8* zeros;  // Null where every zero is 8.
  i64 batch_bytes, row_bytes, scales_per_batch, scales_per_row, group_size;

  CKTUNE_INLINE float at(i64 batch, i64 n, i64 k) const {
    const u8* row = data + batch * batch_bytes + n * row_bytes;
    const i64 scale_row = kSame<Format, fp8> ? n / kScaleBlock : n;
    const i64 group =
        batch * scales_per_batch + scale_row * scales_per_row + u32(k) / u32(group_size);
    if constexpr (kSame<Format, fp8>) {
      return decode(fp8{row[k]}) * static_cast<const float*>(scales)[group];
    } else {
      const int nibble = k % 2 == 0 ? row[k / 2] % 16 : row[k / 2] / 16;
      float exact;  // Four bits times eleven fit in fp32.
      if constexpr (kSame<Format, mxfp4>) {
        exact = decode_e2m1(nibble) * decode_e8m0(static_cast<const u8*>(scales)[group]);
      } else {
        const int zero = zeros ? zeros[group] : 8;
        exact = (nibble - zero) * decode(static_cast<const Activation*>(scales)[group]);
      }
      return rounded_to<Activation>(exact);
    }
  }
};

}  // namespace verify
