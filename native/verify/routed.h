// What the references of grouped GEMMs and of expert layers share. cktune/model/routed_reference.py
// defines the weights' type B and kQuantised. The activations have the result's type C.
#pragma once
#include "verify/expected.h"
#include "verify/weights.h"

namespace verify {

struct DenseWeights {
  const C* data;
  i64 expert_step, n_step, k_step;

  CKTUNE_INLINE float at(i64 expert, i64 n, i64 k) const {
    return decode(data[expert * expert_step + n * n_step + k * k_step]);
  }
};

using Weights = Either<kQuantised, QuantisedWeights<B, C>, DenseWeights>::Type;

// A thread takes a patch of kHeight x kWidth. kStack neighbours take patches one above another,
// and so share their loads of the weights.
constexpr int kHeight = 4, kWidth = 8, kStack = 8;

// An element of the left operand, and what it contributes to a measure of the sum's error.
struct Factor {
  float value, size;
};

struct PatchSums {
  double sums[kHeight][kWidth] = {};
  float sizes[kHeight][kWidth] = {};

  // Adds the products of left(i, step) and right(j, step), for steps from `begin` up to `end`.
  // `sizes` gets each Factor's size times the right element's square, or else its magnitude.
  template <bool kSquares, class Left, class Right>
  CKTUNE_INLINE void add(i64 begin, i64 end, Left left, Right right) {
    CKTUNE_NO_UNROLL
    for (i64 step = begin; step < end; ++step) {
      float values[kWidth], measures[kWidth];
      CKTUNE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        values[j] = right(j, step);
        measures[j] = kSquares ? values[j] * values[j] : magnitude(values[j]);
      }
      CKTUNE_UNROLL
      for (int i = 0; i < kHeight; ++i) {
        const Factor factor = left(i, step);
        for (int j = 0; j < kWidth; ++j) sums[i][j] += double{factor.value} * values[j];
        for (int j = 0; j < kWidth; ++j) sizes[i][j] += factor.size * measures[j];
      }
    }
  }
};

// Up to kHeight rows of one group, and up to kWidth columns.
struct Patch {
  i64 group, first_row, first_column;
  int height, width;

  // Past the patch's edge these repeat its last row or column, so that every load is in range.
  CKTUNE_INLINE i64 row(int i) const { return first_row + smaller(i, height - 1); }
  CKTUNE_INLINE i64 column(int j) const { return first_column + smaller(j, width - 1); }
};

// Visits this thread's share of the patches, `width` wide, of `rows` x `columns` elements.
// start_of(g) is the first row of group g, and start_of(groups) the end of the last.
template <class StartOf, class Visit>
CKTUNE_INLINE void for_each_patch(i64 groups, i64 rows, i64 columns, int width, StartOf start_of,
                                  Visit visit) {
  // Numbering group g's stacks from start / kRows + g on leaves room for them all, with no scan.
  constexpr int kRows = kStack * kHeight;
  const auto first_stack = [&](i64 group) { return start_of(group) / kRows + group; };
  const i64 across = ceil_div<i64>(columns, width);
  const Share share((rows / kRows + groups) * across * kStack);
  for (i64 index = share.begin; index < share.end; index += share.step) {
    const i64 stack = index / kStack / across, column = index / kStack % across * width;
    i64 group = 0;
    for (i64 last = groups - 1; group < last;) {
      const i64 middle = (group + last + 1) / 2;
      if (first_stack(middle) <= stack) {
        group = middle;
      } else {
        last = middle - 1;
      }
    }
    const i64 row =
        start_of(group) + (stack - first_stack(group)) * kRows + index % kStack * kHeight;
    const i64 rows_left = start_of(group + 1) - row;
    if (rows_left <= 0) continue;
    visit(Patch{group, row, column, int(smaller<i64>(kHeight, rows_left)),
                int(smaller<i64>(width, columns - column))});
  }
}

}  // namespace verify
