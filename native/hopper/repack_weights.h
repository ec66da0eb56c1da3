// The pass that makes the blocks of hopper/weight_blocks.h from a checkpoint's weights. It runs
// once for each tensor. What lies past the last row or past K gets a scale of zero.
#pragma once
#include "hopper/gemm_config.h"
#include "hopper/row_order.h"
#include "hopper/weight_blocks.h"

#if CKTUNE_QUANTISED_WEIGHTS

namespace hopper {

using Block = WeightBlock<Config>;

// The formats are those of cktune/model/weights.py.
struct StoredWeights {
  const u8 *codes, *scales, *zeros;
  i64 matrix_bytes, row_bytes, scales_per_matrix, scales_per_row;
  int rows, depth, group_size;
  RowOrder order;
};

// The 128 weights that one row has in one block.
struct StoredRow {
  const StoredWeights& weights;
  i64 matrix;
  int row, first_k;
  bool exists;

  CKTUNE_INLINE bool has(int k) const { return exists && first_k + k < weights.depth; }

  CKTUNE_INLINE u32 code(int k) const {
    if (!has(k)) return 0;
    const u8* start = weights.codes + matrix * weights.matrix_bytes + row * weights.row_bytes;
    if constexpr (Block::kFloat8) return load_global<u8>(start + first_k + k);
    return load_global<u8>(start + (first_k + k) / 2) >> 4 * (k % 2) & 15;
  }

  CKTUNE_INLINE i64 scale_index(int k) const {
    const int scale_row = Block::kFloat8 ? row / 128 : row;
    return matrix * weights.scales_per_matrix + scale_row * weights.scales_per_row +
           (first_k + k) / weights.group_size;
  }

  // The bits of an Element, or MXFP4's byte.
  CKTUNE_INLINE u32 scale(int k) const {
    if (!has(k)) return 0;
    if constexpr (Config::kMicroscaled) return load_global<u8>(weights.scales + scale_index(k));
    if constexpr (!Block::kFloat8) return load_global<u16>(weights.scales + 2 * scale_index(k));
    CKTUNE_NO_UNROLL
    for (int other = 0; other < Block::kDepth; ++other) {
      if ((code(other) & 0x7f) == 0x7f) return 0x7fff;
    }
    bf16 rounded;
    narrow(rounded, load_global<float>(weights.scales + 4 * scale_index(k)));
    return rounded.bits;
  }

  CKTUNE_INLINE u32 zero(int k) const {
    return Block::kNibbleBase + (has(k) ? load_global<u8>(weights.zeros + scale_index(k)) : 0);
  }
};

// A block of 128 threads makes one block of weights.
CKTUNE_KERNEL repack_weights(const __grid_constant__ StoredWeights weights, u8* blocks) {
  const u32 blocks_deep = ceil_div(weights.depth, Block::kDepth);
  const u32 blocks_down = ceil_div(weights.rows, Block::kRows);
  const u32 thread = threadIdx.x;
  const auto own_row = [&](int half) {
    const int row = blockIdx.x / blocks_deep % blocks_down * Block::kRows + thread / 32 * 16 +
                    8 * half + thread % 32 / 4;
    return StoredRow{weights, blockIdx.x / blocks_deep / blocks_down, weights.order.stored_row(row),
                     int(blockIdx.x % blocks_deep * Block::kDepth), row < weights.rows};
  };
  const StoredRow rows[2] = {own_row(0), own_row(1)};
  u8* block = blocks + u64{blockIdx.x} * Block::kBytes;

  CKTUNE_NO_UNROLL
  for (int word = 0; word < Block::kCodeWords; ++word) {
    const int step = Block::kFloat8 ? word / 2 : word;
    u32 packed = 0;
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) {
      CKTUNE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32 code = rows[i % 2].code(16 * step + 8 * (i / 2) + 2 * (thread % 4) + half);
        u32 placed = code << 4 * i;
        if constexpr (Block::kFloat8) placed = i / 2 == word % 2 ? code << 8 * (1 - i % 2) : 0;
        if constexpr (Config::kMicroscaled)
          placed = code / 8 << Block::sign_bit(i) | code % 8 << Block::magnitude_bit(i);
        packed |= placed << 16 * half;
      }
    }
    store_global(block + 16 * (128 * (word / 4) + thread) + 4 * (word % 4), packed);
  }

  constexpr int kGroupDepth = Block::kDepth / Block::kGroups;
  for (int word = thread % 4; word < Block::kScaleWords; word += 4) {
    u32 packed = 0;
    CKTUNE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const StoredRow& row = rows[half];
      const int k = word % Block::kGroups * kGroupDepth;
      u32 value;
      if constexpr (Config::kMicroscaled) {
        value = row.scale(2 * k) | row.scale(2 * k + kGroupDepth) << 8;
      } else {
        value = word < Block::kGroups ? row.scale(k) : row.zero(k);
      }
      packed |= value << 16 * half;
    }
    store_global(block + Block::kCodeBytes + 4 * (thread / 4 * Block::kScaleWords + word), packed);
  }
}
CKTUNE_EXPORT(repack_weights)

}  // namespace hopper

#endif
