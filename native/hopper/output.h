// C, and what is done to a finished sum on its way there.
#pragma once
#include "common/conversions.h"
#include "common/float8.h"
#include "common/fusion.h"
#include "hopper/accumulators.h"
#include "hopper/extent.h"

namespace hopper {

template <class Result>
struct alignas(2 * sizeof(Result)) ResultPair {
  Result at[2];
};

// Whether consecutive pixels of the product may lie apart in C, so that TMA cannot store them.
template <class Config>
constexpr bool kScatters = kPhased || Config::kHalo > 0;

// C as the kernel sees it: with swapped operands its rows are the problem's columns.
template <class Config>
struct Output {
  using Sum = typename Config::Sum;
  using Result = typename Config::Result;

  Result* data;
  i64 ld, batch_stride;
  const float *row_scales, *column_scales;  // Null if there are none.
  int scales_per_line;                      // Otherwise each side has a single one.
  int tma_limit;    // TMA can store the boxes that end within so many elements of a line of C.
  Sum alpha, beta;  // C is not read when beta is zero, so it may hold NaN.
#if defined(CKTUNE_FUSED)
  Fusion fusion;
#endif
#if defined(CKTUNE_OUTPUT_SCALE)
  const float* scale;
#endif

  // What a finished element is multiplied by, before it is rounded.
  CKTUNE_INLINE Sum result_scale() const {
#if defined(CKTUNE_OUTPUT_SCALE)
    return load_global<float>(scale);
#else
    return 1;
#endif
  }

  // What every element is multiplied by.
  CKTUNE_INLINE Sum factor() const {
    return Config::kScalesSums && row_scales && !scales_per_line
               ? alpha * *row_scales * *column_scales
               : alpha;
  }
};

// Alpha and the operands' scales, for one thread's accumulators.
template <class Config>
struct Scaling {
  using Sum = typename Config::Sum;

  const Output<Config>& c;
  const Extent& extent;
  WarpOrigin origin;
  Sum factor;

  CKTUNE_INLINE bool per_line() const { return Config::kScalesSums && c.scales_per_line; }

  CKTUNE_INLINE const float* of_row(int row) const {
    const i64 first = i64{origin.batch & extent.row_batches} * extent.rows;
    return global_place<float>(c.row_scales + first + smaller(origin.row + row, extent.rows - 1));
  }

  CKTUNE_INLINE const float* of_column(int column) const {
    const i64 first = i64{origin.batch & extent.column_batches} * extent.columns;
    return global_place<float>(c.column_scales + first +
                               smaller(origin.column + column, extent.columns - 1));
  }

  // Before the main loop, so that the epilogue does not wait for memory.
  CKTUNE_INLINE void prefetch() const {
    if (per_line()) {
      prefetch_line(of_row(lane() / 16 % Config::kMmasM * 64 + lane() % 16));
      prefetch_line(of_column(lane() * Config::kWgmmaN / 31));
    }
  }

  CKTUNE_INLINE void apply_lines(Sum* four, int mma, int group) const {
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) {
      four[i] *= *of_row(64 * mma + 8 * (i / 2) + lane() / 4) *
                 *of_column(8 * group + i % 2 + lane() % 4 * 2);
    }
  }

  // int8 has the widest tiles, with no registers for an address of each column. So these loads have
  // predicates, and constant offsets from the first.
  CKTUNE_INLINE void apply_lines_of_wide_tile(Accumulators<Config>& sums) const {
    float of_rows[Config::kMmasM][2];
    CKTUNE_UNROLL
    for (int i = 0; i < 2 * Config::kMmasM; ++i)
      of_rows[i / 2][i % 2] = *of_row(i / 2 * 64 + i % 2 * 8 + lane() / 4);
    const float* first = of_column(lane() % 4 * 2);
    const int columns = extent.columns - origin.column - lane() % 4 * 2;
    CKTUNE_UNROLL
    for (int i = 0; i < 2 * Config::kGroupsPerMma; ++i) {
      const int column = i / 2 * 8 + i % 2, place = i / 2 * 4 + i % 2;
      const float scale = column < columns ? load_global<float>(first + column) : 0;
      CKTUNE_UNROLL
      for (int mma = 0; mma < Config::kMmasM; ++mma) {
        sums[mma][place] *= of_rows[mma][0] * scale;
        sums[mma][place + 2] *= of_rows[mma][1] * scale;
      }
    }
  }

  CKTUNE_INLINE void apply(Sum* four, int mma, int group) const {
    if (per_line()) apply_lines(four, mma, group);
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) four[i] *= factor;
  }

  CKTUNE_INLINE void apply(Accumulators<Config>& sums) const {
    if constexpr (Config::kConvertsIntegers) {
      if (per_line()) apply_lines_of_wide_tile(sums);
    } else if (per_line()) {
      for_each_group(sums, [&](Sum* four, int mma, int group) { apply_lines(four, mma, group); });
    }
    if (factor != 1) {
      for_each_group(sums, [&](Sum* four, int, int) {
        CKTUNE_UNROLL
        for (int i = 0; i < 4; ++i) four[i] *= factor;
      });
    }
  }
};

}  // namespace hopper
