// The tile family's grouped GEMM, its weight gradient, and the two products of an expert layer.
// A block computes one tile. The grid is large enough for any routing, and spare blocks end at
// once.
//
// cktune/kernels/tile/routed.py defines the constants ahead of this file.
#include "common/reflection.h"
#include "experts/offsets.h"
#include "experts/sort.h"
#include "experts/sum.h"
#include "tile/gated_epilogue.h"
#include "tile/main_loop.h"
#include "tile/tile_order.h"

namespace tile {

// C, from a tile's corner on.
struct PlainRows {
  using Stored = Output;

  Output* corner;
  i64 ld;
  u32 rows, columns;
  const Element* bias;  // From the tile's first column on.

  CKTUNE_INLINE Output* line(u32 row) const { return corner + row * ld; }
  CKTUNE_INLINE bool reads() const { return false; }
  CKTUNE_INLINE void update(Output& value, Sum sum, u32, u32 column) const {
    if constexpr (kBias) sum += widen(load_global<Element>(bias + column));
    narrow(value, sum);
  }
};

#if defined(CKTUNE_WEIGHT_GRADIENT)

// c[g] = a[rows].T b[rows], where the offsets divide all `rows` among the groups.
CKTUNE_KERNEL_OF(kThreads)
weight_gradient(const Element* a, const Element* b, Output* c, const int* offsets, u32 m, u32 n,
                u32 rows) {
  const Work work =
      locate(block_index(), block_count(), ceil_div<u32>(m, kRows), ceil_div<u32>(n, kColumns));
  const experts::RowRange range = experts::rows_of_group(offsets, work.batch, rows);
  const u32 depth = range.end - range.begin;
  a += i64{range.begin} * m;
  b += i64{range.begin} * n;
  const Window window{};
  const bool vectors =
      OperandA::suits_vectors(a, m, m, window) && OperandB::suits_vectors(b, n, n, window);
  const Operands operands{{a, m, m, work.row, window, depth},
                          {b, n, n, work.column, window, depth}};

  Wave wave;
  run_main_loop(wave, operands, 0, ceil_div<u32>(depth, kDepth), vectors, m, n, depth);
  Output* corner = c + (i64{work.batch} * m + work.row) * n + work.column;
  store(wave, PlainRows{corner, n, m - work.row, n - work.column, nullptr});
}
CKTUNE_EXPORT(weight_gradient)

#else

// Rows of A, each times the weights of its expert.
struct RoutedProduct {
  const Element* a;
  Weights b;
  const Element* bias;  // [experts, n]. Read only with kBias.
  Output* c;
  i64 lda, ldb, b_step, ldc;
  u32 n, k;
};

struct RoutedTile {
  experts::RowTile rows;
  u32 column;
};

// A spare block's tile has no rows.
CKTUNE_INLINE RoutedTile find_tile(const experts::RowTiles& list, u32 columns) {
  const u32 tile_rows = list.count(), tile_columns = ceil_div<u32>(columns, kColumns);
  if (block_index() >= tile_rows * tile_columns) return {};
  const Work work = locate(block_index(), tile_rows * tile_columns, tile_rows, tile_columns);
  return {list.at(work.row / kRows), work.column};
}

// A grouped GEMM, and an expert layer's second product. Each expert's rows of A are adjacent.
CKTUNE_KERNEL_OF(kThreads) grouped_product(RoutedProduct given, experts::RowTiles list) {
  const RoutedTile tile = find_tile(list, given.n);
  const u32 rows = tile.rows.rows, n = given.n, k = given.k;
  if (rows == 0) return;
  const Element* a = given.a + tile.rows.first_row * given.lda;
  const Weights b = weights_of_batch(given.b, tile.rows.expert, given.b_step);
  const Window window{};
  const bool vectors = OperandA::suits_vectors(a, given.lda, rows, window) &&
                       OperandB::suits_vectors(b, given.ldb, n, window);
  const Operands operands{{a, given.lda, rows, 0, window, k},
                          {b, given.ldb, n, tile.column, window, k}};

  Wave wave;
  run_main_loop(wave, operands, 0, ceil_div<u32>(k, kDepth), vectors, rows, n, k);
  Output* corner = given.c + tile.rows.first_row * given.ldc + tile.column;
  const Element* bias = kBias ? given.bias + i64{tile.rows.expert} * n + tile.column : nullptr;
  store(wave, PlainRows{corner, given.ldc, rows, n - tile.column, bias});
}
CKTUNE_EXPORT(grouped_product)

#endif

#if defined(CKTUNE_EXPERT_LAYER)

// An expert layer's first product. Its loads gather each expert's tokens, and C gets the gate's
// results in the sorted order of the rows.
CKTUNE_KERNEL_OF(kThreads)
gated_product(RoutedProduct given, experts::RowTiles list, const u32* token_of_row) {
  const u32 intermediate = given.n / 2, k = given.k;
  const u32 columns = kInterleaved ? given.n : 2 * kGateRun * ceil_div<u32>(intermediate, kGateRun);
  const RoutedTile tile = find_tile(list, columns);
  const u32 rows = tile.rows.rows;
  if (rows == 0) return;
  const Weights b = weights_of_batch(given.b, tile.rows.expert, given.b_step);
  const u32 adjacent = kInterleaved ? given.n : intermediate;  // Columns that lie together in B.
  const bool vectors = OperandA::suits_vectors(given.a, given.lda, rows, Window{}) &&
                       OperandB::suits_vectors(b, given.ldb, adjacent, Window{});
  const LineMap tokens{token_of_row + tile.rows.first_row};
  const LineMap halves{nullptr, kInterleaved ? 0 : intermediate};
  const Operands operands{{given.a, given.lda, rows, 0, tokens, k},
                          {b, given.ldb, columns, tile.column, halves, k}};

  Wave wave;
  run_main_loop(wave, operands, 0, ceil_div<u32>(k, kDepth), vectors, rows, adjacent, k);
  Element* first_row = given.c + tile.rows.first_row * given.ldc;
  const Element* bias = kBias ? given.bias + i64{tile.rows.expert} * given.n : nullptr;
  store_shuffled<2 * kGateRun>(
      wave, GatedRows{first_row, given.ldc, rows, tile.column, intermediate, bias});
}
CKTUNE_EXPORT(gated_product)

#endif

CKTUNE_DATA reflect::Instance cktune_instance =
    reflect::Instance("tile")
        .with("dtype", reflect::type_name<Element>())
        .with_layout(kARowMajor, kBRowMajor)
        .with("pipeline", kPipelineName)
        .with("b_dtype", reflect::type_name<Weight>())
        .with("tile", reflect::Shape{kRows, kColumns, kDepth})
        .with("warp", reflect::Shape{kWarpSide, kWarpSide, kWarpDepth})
        .with("wave", reflect::Shape{kWaveRows, kWaveColumns, 1})
        .with("scheduler", kInterwave ? "interwave" : "intrawave")
        .with("epilogue", kShuffle ? "cshuffle" : "default")
        .with_unless_zero("stages", kStages)
#if defined(CKTUNE_EXPERT_LAYER)
        .with("op", "moe");
#else
        .with("op", "grouped");
#endif

}  // namespace tile
