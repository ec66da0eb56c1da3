// C, what is done to a sum on its way there, and the second pass of split-K.
#pragma once
#include "common/fusion.h"
#include "common/window.h"
#include "cpu/vectors.h"

namespace cpu {

struct Output {
  Result* data;
  i64 ld, step;
  float alpha, beta;  // C is not read when beta is zero, so it may hold NaN.
  Fusion fusion;
#if defined(CKTUNE_OUTPUT_SCALE)
  const float* scale;
#endif

  // Finishes `count` sums of a row, from `first` on. sums(column) gives a vector of them.
  template <class Sums>
  CKTUNE_INLINE void finish(const Window& window, i64 batch, i64 row, i64 first, i64 count,
                            Sums sums) const {
    const i64 line = window.line(row);
    for (i64 column = 0; column < count && line >= 0; column += kLanes) {
      Result* c = data + batch * step + line * ld + first + column;
      Vector value = alpha * sums(column);
      if (beta != 0) value += beta * load_first(c, count - column);
      value = fused(value, fusion.from(batch, row, first + column), count - column);
#if defined(CKTUNE_OUTPUT_SCALE)
      value *= *scale;
#endif
      store_first(c, value, count - column);
    }
  }

  CKTUNE_INLINE static Vector fused(Vector sums, const Fusion& here, i64 count) {
#if defined(CKTUNE_FUSED)
    float tensors[Fusion::kSlots][kLanes], lanes[kLanes];
    CKTUNE_UNROLL
    for (int i = 0; i < kTensorCount; ++i) {
      const bool single = Fusion::spread(i) == Fusion::kColumn;
      const Vector found = load_first(here.tensors[i], single ? 1 : count);
      store(tensors[i], single ? found[0] - Vector{} : found);
    }
    store(lanes, sums);
    CKTUNE_NO_UNROLL  // As a loop, it is vectorised.
        for (int lane = 0; lane < kLanes; ++lane) {
      float d[Fusion::kSlots];
      CKTUNE_UNROLL
      for (int i = 0; i < kTensorCount; ++i) d[i] = tensors[i][lane];
      lanes[lane] = epilogue(lanes[lane], d);
    }
    return load(lanes);
#else
    return sums;
#endif
  }
};

// The second pass of split-K: adds the slices in the order of K.
CKTUNE_KERNEL add_slices(const float* partials, i64 batches, i64 m, i64 n, Output c, Window all) {
  for (i64 line = host::this_block.index; line < batches * m; line += host::this_block.count) {
    const float* first = partials + (line / m * kSplitK * m + line % m) * n;
    const Window window = all.of_batch(line / m);
    c.finish(window, window.group(line / m), line % m, 0, n, [&](i64 column) {
      Vector sum = {};
      for (int slice = 0; slice < kSplitK; ++slice)
        sum += load_first(first + slice * m * n + column, n - column);
      return sum;
    });
  }
}
CKTUNE_EXPORT(add_slices)

}  // namespace cpu
