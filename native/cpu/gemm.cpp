// The CPU GEMM. A block computes one cache tile of C in fp32, and rounds it once at the end. For
// each step of K it packs both operands into fp32, padded with zeros, so that the register-tile
// loop sees neither types, layouts nor edges, nor whether it is a convolution.
//
// cktune/kernels/cpu.py defines the constants ahead of this file.
#include "common/border_taps.h"
#include "common/fusion.h"
#include "common/reflection.h"
#include "common/relayout.h"
#include "cpu/panels.h"

namespace cpu {

__attribute__((noinline)) static void multiply_registers(float* sums, const float* a,
                                                         const float* b, int depth,
                                                         bool accumulate) {
  Vector tile[kRegisterRows][kVectors] = {};
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; ++k) {
    Vector line[kVectors];
    CKTUNE_UNROLL
    for (int v = 0; v < kVectors; ++v) line[v] = load(b + k * kRegisterColumns + v * kLanes);
    CKTUNE_UNROLL
    for (int row = 0; row < kRegisterRows; ++row) {
      CKTUNE_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[row][v] += a[row * kRowPitch + k] * line[v];
    }
  }
  CKTUNE_UNROLL
  for (int row = 0; row < kRegisterRows; ++row) {
    CKTUNE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* place = sums + row * kColumns + v * kLanes;
      store(place, accumulate ? load(place) + tile[row][v] : tile[row][v]);
    }
  }
}

struct Output {
  Element* data;
  i64 ld, step;
  float alpha, beta;  // C is not read when beta is zero, so it may hold NaN.
  Fusion fusion;

  // Finishes `count` sums of a row, from `first` on. sums(column) gives a vector of them.
  template <class Sums>
  CKTUNE_INLINE void finish(const Window& window, i64 batch, i64 row, i64 first, i64 count,
                            Sums sums) const {
    const i64 line = window.line(row);
    for (i64 column = 0; column < count && line >= 0; column += kLanes) {
      Element* c = data + batch * step + line * ld + first + column;
      Vector value = alpha * sums(column);
      if (beta != 0) value += beta * load_first(c, count - column);
      store_first(c, fused(value, fusion.from(batch, row, first + column), count - column),
                  count - column);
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

#if defined(CKTUNE_CONVOLUTION)

// Recomputes the NaNs among a tile's sums. See common/border_taps.h.
static void recompute_nans(Scratch& scratch, const BackwardDataTerms& terms, u32 first_row,
                           u32 first_column, int rows, int columns) {
  bool all_finite = true;
  for (int column = 0; column < columns; ++column)
    all_finite &= __builtin_isfinite(scratch.sums[0][column]);
  if (all_finite) return;
  const auto load_one = [](const Element* from) { return load_first(from, 1)[0]; };
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      float& sum = scratch.sums[row][column];
      if (is_nan(sum)) sum = terms.sum(first_row + row, first_column + column, load_one);
    }
  }
}

#endif

CKTUNE_KERNEL gemm(const Element* a, const Element* b, float* partials, i64 m, i64 n, i64 k,
                   i64 lda, i64 ldb, i64 a_step, i64 b_step, Output c, Window all) {
  Scratch& scratch = *static_cast<Scratch*>(host::this_block.shared);
  const i64 row_tiles = ceil_div<i64>(m, kRows), column_tiles = ceil_div<i64>(n, kColumns);
  const i64 tile = host::this_block.index % (row_tiles * column_tiles);
  const i64 part = host::this_block.index / (row_tiles * column_tiles), slice = part % kSplitK;
  const Window window = all.of_batch(part / kSplitK);
  const i64 batch = window.group(part / kSplitK), whole = window.depth(k);
  const i64 first_row = tile % row_tiles * kRows, first_column = tile / row_tiles * kColumns;
  const int rows = smaller<i64>(kRows, m - first_row);
  const int columns = smaller<i64>(kColumns, n - first_column);

  const i64 begin = whole * slice / kSplitK, end = whole * (slice + 1) / kSplitK;
  if (kPhased && begin == end) __builtin_memset(scratch.sums, 0, sizeof(scratch.sums));
  for (i64 at = begin; at < end; at += kDepth) {
    const int depth = smaller<i64>(kDepth, end - at);
    pack_a(scratch, {a + batch * a_step, lda, m, first_row, at, rows, depth, window});
    pack_b(scratch, {b + batch * b_step, ldb, n, first_column, at, columns, depth, window});
    for (int column = 0; column < columns; column += kRegisterColumns) {
      for (int row = 0; row < rows; row += kRegisterRows) {
        multiply_registers(&scratch.sums[row][column], scratch.a[row],
                           scratch.b[column / kRegisterColumns][0], depth, at > begin);
      }
    }
  }
#if defined(CKTUNE_CONVOLUTION)
  if (kBackwardData && has_taps_outside(all)) {
    const BackwardDataTerms terms{a, b, window, u32(batch), u32(n), u32(begin), u32(end)};
    recompute_nans(scratch, terms, first_row, first_column, rows, columns);
  }
#endif

  for (int row = 0; row < rows; ++row) {
    const float* sums = scratch.sums[row];
    if constexpr (kSplitK > 1) {
      float* to = partials + (part * m + first_row + row) * n + first_column;
      __builtin_memcpy(to, sums, columns * sizeof(float));
    } else {
      c.finish(window, batch, first_row + row, first_column, columns,
               [&](i64 column) { return load(sums + column); });
    }
  }
}
CKTUNE_EXPORT(gemm)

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

CKTUNE_DATA reflect::Instance cktune_instance =
    reflect::Instance("cpu")
        .with("dtype", reflect::type_name<Element>())
        .with_layout(kARowMajor, kBRowMajor)
        .with("pipeline", "packed")
        .with("tile", reflect::Shape{kRows, kColumns, kDepth})
        .with("wave", reflect::Shape{1, 1, 1})
        .with("warp", reflect::Shape{kRegisterRows, kRegisterColumns, 1})
        .with("split_k", kSplitK);

}  // namespace cpu
