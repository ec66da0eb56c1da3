// The fp64 reference of a GEMM. cktune/ops/gemm/reference.py defines the types A and B.
#pragma once
#include "verify/expected.h"

namespace verify {

constexpr int kHeight = 4, kWidth = 8;

// Fills `expected` for a slab: `rows` rows from `first_row` on, of `batches` matrices from
// `first_batch` on. A thread takes a kHeight x kWidth patch.
CKTUNE_KERNEL reference(const A* a, const B* b, const C* old_c, const float* a_scales,
                        const float* b_scales, Expected* expected, i64 first_batch, i64 batches,
                        i64 first_row, i64 rows, i64 n, i64 k, i64 a_batch, i64 a_row, i64 a_k,
                        i64 b_batch, i64 b_k, i64 b_column, i64 c_batch, i64 ldc, i64 a_scale_batch,
                        i64 b_scale_batch, i64 scale_step, float alpha, float beta, Bound bound) {
  // Neighbouring threads take a block of patches 8 high, which share their loads.
  const i64 down = ceil_div<i64>(rows, 8 * kHeight), across = ceil_div<i64>(n, kWidth);
  const Share share(batches * down * across * 8);
  for (i64 patch = share.begin; patch < share.end; patch += share.step) {
    const i64 batch = patch / 8 / across / down;
    const i64 row = (patch / 8 / across % down * 8 + patch % 8) * kHeight;
    const i64 column = patch / 8 % across * kWidth;
    if (row >= rows) continue;
    const A* a_patch = a + (first_batch + batch) * a_batch + (first_row + row) * a_row;
    const B* b_patch = b + (first_batch + batch) * b_batch + column * b_column;
    const int last_row = smaller<i64>(kHeight, rows - row) - 1;
    const int last_column = smaller<i64>(kWidth, n - column) - 1;

    double sums[kHeight][kWidth] = {};
    float sizes[kHeight][kWidth] = {};
    CKTUNE_NO_UNROLL
    for (i64 step = 0; step < k; ++step) {
      float right[kWidth];
      CKTUNE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        right[j] = decode(b_patch[step * b_k + smaller(j, last_column) * b_column]);
      }
      CKTUNE_UNROLL
      for (int i = 0; i < kHeight; ++i) {
        const float left = decode(a_patch[smaller(i, last_row) * a_row + step * a_k]);
        for (int j = 0; j < kWidth; ++j) sums[i][j] += double{left} * right[j];
        for (int j = 0; j < kWidth; ++j) sizes[i][j] += magnitude(left) * magnitude(right[j]);
      }
    }

    CKTUNE_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      CKTUNE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        if (i > last_row || j > last_column) continue;
        const i64 at = (first_batch + batch) * c_batch + (first_row + row + i) * ldc + column + j;
        const double old = beta == 0 ? 0 : double{beta} * decode(old_c[at]);
        double factor = alpha;
        if (a_scales) {
          factor *=
              a_scales[(first_batch + batch) * a_scale_batch + (first_row + row + i) * scale_step];
          factor *= b_scales[(first_batch + batch) * b_scale_batch + (column + j) * scale_step];
        }
        expected[(batch * rows + row + i) * n + column + j] = bound.around(
            factor * sums[i][j] + old, magnitude(factor) * sizes[i][j] + magnitude(old));
      }
    }
  }
}
CKTUNE_EXPORT(reference)

}  // namespace verify
