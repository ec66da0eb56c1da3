// The fp64 reference of a GEMM. cktune/ops/gemm/reference.py defines the types A and B,
// and kBlockScaled.
#pragma once
#include "verify/expected.h"
#include "verify/weights.h"

namespace verify {

constexpr int kHeight = 4, kWidth = 8;

// The fp32 scales of an 8-bit operand, as a matrix with a row for each of A's rows or B's columns.
// A step of zero repeats them along that axis.
struct Scales {
  const float* data;  // Null if there are none.
  i64 batch_step, line_step, k_step;

  CKTUNE_INLINE double at(i64 batch, i64 line, i64 k) const {
    return data[batch * batch_step + line * line_step + k / kScaleBlock * k_step];
  }
};

// B's elements, by batch, column and k.
template <class Element>
struct PlainOperand {
  const Element* data;
  i64 batch_step, k_step, column_step;

  CKTUNE_INLINE float at(i64 batch, i64 column, i64 k) const {
    return decode(data[batch * batch_step + column * column_step + k * k_step]);
  }
};

using OperandB =
    Either<kSame<B, int4> || kSame<B, mxfp4>, QuantisedWeights<B, A>, PlainOperand<B>>::Type;

// A scaled element has more bits than fp32 holds.
using Factor = Either<kBlockScaled, double, float>::Type;

// Fills `expected` for a slab: `rows` rows from `first_row` on, of `batches` matrices from
// `first_batch` on. A thread takes a kHeight x kWidth patch.
CKTUNE_KERNEL reference(const A* a, OperandB b, const C* old_c, Scales a_scales, Scales b_scales,
                        const float* c_scale, Expected* expected, i64 first_batch, i64 batches,
                        i64 first_row, i64 rows, i64 n, i64 k, i64 a_batch, i64 a_row, i64 a_k,
                        i64 c_batch, i64 ldc, float alpha, float beta, Bound bound) {
  // Neighbouring threads take a block of patches 8 high, which share their loads.
  const i64 down = ceil_div<i64>(rows, 8 * kHeight), across = ceil_div<i64>(n, kWidth);
  const Share share(batches * down * across * 8);
  for (i64 patch = share.begin; patch < share.end; patch += share.step) {
    const i64 batch = patch / 8 / across / down;
    const i64 row = (patch / 8 / across % down * 8 + patch % 8) * kHeight;
    const i64 column = patch / 8 % across * kWidth;
    if (row >= rows) continue;
    const A* a_patch = a + (first_batch + batch) * a_batch + (first_row + row) * a_row;
    const int last_row = smaller<i64>(kHeight, rows - row) - 1;
    const int last_column = smaller<i64>(kWidth, n - column) - 1;

    double sums[kHeight][kWidth] = {};
    float sizes[kHeight][kWidth] = {};
    CKTUNE_NO_UNROLL
    for (i64 step = 0; step < k; ++step) {
      Factor right[kWidth];
      CKTUNE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const i64 line = column + smaller(j, last_column);
        right[j] = b.at(first_batch + batch, line, step);
        if (kBlockScaled) right[j] *= b_scales.at(first_batch + batch, line / kScaleBlock, step);
      }
      CKTUNE_UNROLL
      for (int i = 0; i < kHeight; ++i) {
        const int line = smaller(i, last_row);
        Factor left = decode(a_patch[line * a_row + step * a_k]);
        if (kBlockScaled) left *= a_scales.at(first_batch + batch, first_row + row + line, step);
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
        double factor = c_scale ? double{alpha} * *c_scale : alpha;
        if (a_scales.data && !kBlockScaled) {
          factor *= a_scales.at(first_batch + batch, first_row + row + i, 0);
          factor *= b_scales.at(first_batch + batch, column + j, 0);
        }
        expected[(batch * rows + row + i) * n + column + j] = bound.around(
            factor * sums[i][j] + old, magnitude(factor) * sizes[i][j] + magnitude(old));
      }
    }
  }
}
CKTUNE_EXPORT(reference)

}  // namespace verify
