// Quantised weights as wgmma's rows. They are repacked once into blocks of 64 rows by 128 of K, in
// which each thread of a warpgroup finds its own codes and scales with a few conflict-free loads.
//
// A block holds vectors of 16 bytes for each thread, and then the scale words of each pair of rows
// (r, r + 8). A thread's codes are in the order of its wgmma fragments: for each step of 16 in K,
// register i holds row r + 8 * (i % 2), at k = 8 * (i / 2) + 2 * (lane % 4) and the next.
#pragma once
#include "hopper/instructions.h"

namespace hopper {

// A thread's part of 64 x 16 weights, as pairs of 16-bit values.
using Fragment = u32[4];

CKTUNE_INLINE constexpr u32 both_halves(u32 half) { return half << 16 | half; }

template <class Config>
struct WeightBlock {
  using Element = typename Config::RowElement;

  static constexpr int kRows = 64, kDepth = 128, kSteps = kDepth / 16;
  static constexpr bool kFloat8 = Config::kWeightBits == 8;
  static constexpr int kCodeWords = kFloat8 ? 2 * kSteps : kSteps;  // Of one thread.
  static constexpr int kCodeBytes = 128 * 4 * kCodeWords;

  // A scale word is a pair of Elements, and any words of zero points follow the scales. MXFP4's
  // four pairs of exponents share two words.
  static constexpr int kGroups = Config::kScaleGroups;
  static constexpr int kScaleWords =
      Config::kMicroscaled ? 2 : kGroups * (Config::kZeroPoints ? 2 : 1);
  static constexpr int kBytes = kCodeBytes + 32 * 4 * kScaleWords;
  static constexpr int kMostBytes = kCodeBytes + 1024;  // With any group size.

  // The Element whose last place is 1. A nibble that is ORed into it is added to it.
  static constexpr u32 kNibbleBase = kSame<Element, bf16> ? 0x4300 : 0x6400;

  static_assert(!kFloat8 || kSame<Element, bf16>, "an fp8 block's scale would underflow in fp16");

  // Where the sign and the magnitude of register i's e2m1 codes lie in each half of a word. The
  // first two registers reach their places in a bf16 with a single shift.
  CKTUNE_INLINE static constexpr int sign_bit(int i) { return i == 0 ? 15 : 11 + i; }
  CKTUNE_INLINE static constexpr int magnitude_bit(int i) { return i == 3 ? 9 : 6 - 3 * i; }

  u32 codes[kCodeWords];
  Words<4 * kScaleWords> scales;

  // `thread` counts within the warpgroup.
  CKTUNE_INLINE void load(u32 block, u32 thread) {
    scales = load_element<Words<4 * kScaleWords>>(block + kCodeBytes + thread / 4 * sizeof scales);
    CKTUNE_UNROLL
    for (int vector = 0; vector < kCodeWords / 4; ++vector)
      load_shared(codes + 4 * vector, block + 16 * (128 * vector + thread));
  }

  CKTUNE_INLINE void dequantise(Fragment& fragment, int step) const {
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kFloat8) {
        fragment[i] = from_fp8(step, i);
      } else if constexpr (Config::kMicroscaled) {
        fragment[i] = from_mxfp4(step, i);
      } else {
        fragment[i] = from_int4(step, i);
      }
    }
  }

 private:
  // The subtraction is exact, so a weight is rounded once.
  CKTUNE_INLINE u32 from_int4(int step, int i) const {
    const int group = step * kGroups / kSteps;
    u32 zeros = both_halves(kNibbleBase + 8);
    if constexpr (Config::kZeroPoints) zeros = repeat_half(scales.at[kGroups + group], i % 2);
    const u32 nibbles =
        mask_and_set(codes[step] >> 4 * i, both_halves(15), both_halves(kNibbleBase));
    return multiply_pairs<Element>(subtract_pairs<Element>(nibbles, zeros),
                                   repeat_half(scales.at[group], i % 2));
  }

  // At the bottom of a bf16's exponent, a code is 2^-126 of its value.
  CKTUNE_INLINE u32 from_mxfp4(int step, int i) const {
    const u32 word = codes[step];
    const int shift = 6 - magnitude_bit(i);
    const u32 magnitudes = (shift < 0 ? word >> -shift : word << shift) & both_halves(7 << 6);
    const u32 signs = word << (15 - sign_bit(i)) & both_halves(0x8000);
    const u32 values = multiply_pairs<bf16>(signs | magnitudes, both_halves((127 + 126) << 7));
    const int group = step / 2;
    const u32 exponents = group % 2 ? scales.at[group / 2] >> 1 : scales.at[group / 2] << 7;
    const u32 weights =
        multiply_pairs<bf16>(values, repeat_half(exponents & both_halves(0xff << 7), i % 2));
    if constexpr (kSame<Element, bf16>) return weights;
    return round_pair<Element>(bit_cast<float>(weights << 16), bit_cast<float>(weights & ~0xffffu));
  }

  // Likewise an e4m3 code is 2^-120 of its value. A row with a NaN among its codes has a NaN scale.
  CKTUNE_INLINE u32 from_fp8(int step, int i) const {
    const u32 word = codes[2 * step + i / 2] << 8 * (i % 2);
    const u32 small = (word & both_halves(0x8000)) | (word >> 4 & both_halves(0x7f << 4));
    const u32 values = multiply_pairs<bf16>(small, both_halves((127 + 120) << 7));
    return multiply_pairs<bf16>(values, repeat_half(scales.at[0], i % 2));
  }
};

// A stage's blocks, in place of an OperandTile. The tensor map's dimensions are the bytes of a
// 128-byte line, a block's lines, the blocks along K, those along the rows, and the batch.
template <class Config>
struct WeightBlockTile {
  using Block = WeightBlock<Config>;

  static constexpr int kBlocks = Config::kTileM / Block::kRows;
  static constexpr int kBytes = kBlocks * Block::kMostBytes;
  static_assert(Config::kTileK == Block::kDepth && Config::kClusterN == 1);

  const TensorMap& map;
  int multicast_index;
  u16 multicast_mask = 0;

  template <class Window>
  CKTUNE_INLINE void load(u32 tile, u32 origin, u32 k, int batch, const Window&,
                          Barrier landed) const {
    tma_load_5d(tile, map, {0, 0, int(k / Block::kDepth), int(origin / Block::kRows), batch},
                landed);
  }

  CKTUNE_INLINE void prefetch(u32 origin, u32 k, int batch) const {
    tma_prefetch_5d(map, {0, 0, int(k / Block::kDepth), int(origin / Block::kRows), batch});
  }
};

}  // namespace hopper
