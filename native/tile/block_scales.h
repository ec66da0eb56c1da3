// Block-scaled fp8: a scale for each 1x128 of A and each 128x128 of B. A step of K lies within one
// block. Its products are summed apart from the others, and then scaled and added to the total.
#pragma once
#include "tile/instruction.h"

#if defined(CKTUNE_BLOCK_SCALES)

namespace tile {

constexpr int kScaleBlock = 128;
static_assert(kScaleBlock % kDepth == 0);

// One operand's scales. A line is a row of A, or a block of B's columns.
struct BlockScales {
  const float* data;
  i64 batch_step, line_step, block_step;
};

// A lane's scales, for a wave that has kDown x kAcross instruction tiles.
template <int kDown, int kAcross>
struct LaneScales {
#if defined(CKTUNE_AMD)
  static constexpr int kLaneRows = 1;
#else
  static constexpr int kLaneRows = 2;  // Pairs of its sums alternate between them.
#endif
  // Only a wave whose width does not divide a block can have columns in two.
  static constexpr int kColumnScales = kScaleBlock % (kAcross * kWarpSide) ? kAcross : 1;

  const float *a_start, *b_start;
  i64 a_block_step, b_block_step;
  u32 a_offsets[kDown][kLaneRows], b_offsets[kColumnScales];
  float a[kDown][kLaneRows], b[kColumnScales];

  // `row` and `column` are the wave's corner in C. Past C's edge, the last scale serves.
  CKTUNE_INLINE void locate(const BlockScales& of_a, const BlockScales& of_b, u32 batch, u32 row,
                            u32 column, u32 lane, u32 m, u32 n) {
    a_start = of_a.data + batch * of_a.batch_step;
    b_start = of_b.data + batch * of_b.batch_step;
    a_block_step = of_a.block_step;
    b_block_step = of_b.block_step;
    CKTUNE_UNROLL
    for (int i = 0; i < kDown; ++i) {
      CKTUNE_UNROLL
      for (int r = 0; r < kLaneRows; ++r) {
        const u32 line = row + i * kWarpSide + Instruction::row(lane, 2 * r);
        a_offsets[i][r] = smaller(line, m - 1) * u32(of_a.line_step) * u32(sizeof(float));
      }
    }
    CKTUNE_UNROLL
    for (int j = 0; j < kColumnScales; ++j) {
      const u32 line = smaller(column + j * kWarpSide, n - 1) / kScaleBlock;
      b_offsets[j] = line * u32(of_b.line_step) * u32(sizeof(float));
    }
  }

  CKTUNE_INLINE void load(u32 step) {
    const u32 block = step / (kScaleBlock / kDepth);
    const u8* a_block = reinterpret_cast<const u8*>(a_start + block * a_block_step);
    const u8* b_block = reinterpret_cast<const u8*>(b_start + block * b_block_step);
    CKTUNE_UNROLL
    for (int i = 0; i < kDown; ++i) {
      CKTUNE_UNROLL
      for (int r = 0; r < kLaneRows; ++r) a[i][r] = load_global<float>(a_block + a_offsets[i][r]);
    }
    CKTUNE_UNROLL
    for (int j = 0; j < kColumnScales; ++j) b[j] = load_global<float>(b_block + b_offsets[j]);
  }

  // The factor of one sum of instruction tile (i, j).
  CKTUNE_INLINE float at(int i, int j, int sum) const {
    return a[i][sum / 2 % kLaneRows] * b[j % kColumnScales];
  }
};

}  // namespace tile

#endif
