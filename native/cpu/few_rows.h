// A tile of a GEMM with very few rows. Each element of B is used so few times that packing it would
// cost more than multiplying it, so B is read where it lies, in the order that it is stored.
#pragma once
#include "cpu/cache_tile.h"

namespace cpu {

constexpr int kFewRows = 3;
constexpr int kStreams = 4;  // Lines of B that are read side by side, to hide latencies.

struct FewRows {
  const Element *a, *b;  // At the tile's first column, and the start of its part of K.
  i64 lda, ldb, depth;
  int rows, columns;
};

CKTUNE_INLINE float sum_of_lanes(Vector vector) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

// For a B with K contiguous. Past the last column, a stream repeats that one.
CKTUNE_INLINE void take_dot_products(Scratch& scratch, const FewRows& part) {
  for (int column = 0; column < part.columns; column += kStreams) {
    const Element* lines[kStreams];
    for (int i = 0; i < kStreams; ++i)
      lines[i] = part.b + smaller(column + i, part.columns - 1) * part.ldb;
    for (int row = 0; row < part.rows; ++row) {
      Vector sums[kStreams] = {};
      const auto add = [&](i64 k, i64 count) __attribute__((always_inline)) {
        const Vector a = load_first(part.a + row * part.lda + k, count);
        CKTUNE_UNROLL
        for (int i = 0; i < kStreams; ++i) sums[i] += a * load_first(lines[i] + k, count);
      };
      i64 k = 0;
      for (; k + kLanes <= part.depth; k += kLanes) add(k, kLanes);
      if (k < part.depth) add(k, part.depth - k);
      for (int i = 0; i < kStreams; ++i) scratch.sums[row][column + i] = sum_of_lanes(sums[i]);
    }
  }
}

// For a B with N contiguous: adds kCount of its rows, from `k` on.
template <int kCount>
CKTUNE_INLINE void add_scaled_rows(Scratch& scratch, const FewRows& part, i64 k) {
  for (int row = 0; row < part.rows; ++row) {
    Element factors[kLanes] = {};
    __builtin_memcpy(factors, part.a + row * part.lda + k, kCount * sizeof(Element));
    const Vector a = load(factors);
    const auto add = [&](int column, int count) __attribute__((always_inline)) {
      Vector sum = load(&scratch.sums[row][column]);
      CKTUNE_UNROLL
      for (int i = 0; i < kCount; ++i)
        sum += a[i] * load_first(part.b + (k + i) * part.ldb + column, count);
      store(&scratch.sums[row][column], sum);
    };
    int column = 0;
    for (; column + kLanes <= part.columns; column += kLanes) add(column, kLanes);
    if (column < part.columns) add(column, part.columns - column);
  }
}

static void multiply_few_rows(Scratch& scratch, const FewRows& part) {
  __builtin_memset(scratch.sums, 0, part.rows * sizeof scratch.sums[0]);
  if constexpr (kBRowMajor) {
    i64 k = 0;
    for (; k + kStreams <= part.depth; k += kStreams) add_scaled_rows<kStreams>(scratch, part, k);
    for (; k < part.depth; ++k) add_scaled_rows<1>(scratch, part, k);
  } else {
    take_dot_products(scratch, part);
  }
}

}  // namespace cpu
