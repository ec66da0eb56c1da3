// Grouped GEMMs and expert layers on the CPU. A block multiplies one cache tile of one expert,
// whose rows are gathered, and whose weights are dequantised, into the fp32 panels.
//
// cktune/kernels/cpu_experts.py defines the constants and gated() ahead of this file.
#include "cpu/cache_tile.h"
#include "cpu/operand.h"
#include "experts/row_tiles.h"

namespace cpu {

using experts::RowTile;
using experts::RowTiles;
using Dense = Operand<Element, float>;
using Weights = Operand<Either<kFourBit, u8, BElement>::Type, Either<kMxfp4, u8, BScale>::Type>;

// Leaves the product of `rows` lines of A and `columns` lines of B in the scratch's sums.
// a(row, k, count) and b(column, k, count) give up to `count` elements of a line from `k` on.
template <class A, class B>
CKTUNE_INLINE Scratch& multiply(int rows, int columns, i64 begin, i64 end, A a, B b) {
  Scratch& scratch = *static_cast<Scratch*>(host::this_block.shared);
  __builtin_memset(&scratch, 0, sizeof(scratch));
  for (i64 at = begin; at < end; at += kDepth) {
    const int depth = smaller<i64>(kDepth, end - at);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < depth; i += kLanes) store(&scratch.a[row][i], a(row, at + i, depth - i));
    }
    for (int column = 0; column < columns; ++column) {
      for (int i = 0; i < depth; i += kLanes) {
        const Vector values = b(column, at + i, depth - i);
        for (int lane = 0; lane < kLanes; ++lane)
          scratch.b[column / kRegisterColumns][i + lane][column % kRegisterColumns] = values[lane];
      }
    }
    multiply_panels(scratch, rows, columns, depth, true);
  }
  return scratch;
}

CKTUNE_INLINE void store_line(Element* to, const float* values, int count) {
  for (int i = 0; i < count; i += kLanes) store_first(to + i, load(values + i), count - i);
}

CKTUNE_INLINE float bias_at(const Element* bias, i64 index) {
  return bias ? load_first(bias + index, 1)[0] : 0;
}

// This block's run of `n` columns, and which row tile or other part of the rows goes with it.
struct Columns {
  i64 part, first;
  int count;

  CKTUNE_INLINE explicit Columns(i64 n) {
    const i64 across = ceil_div<i64>(n, kColumns);
    part = host::this_block.index / across;
    first = host::this_block.index % across * kColumns;
    count = smaller<i64>(kColumns, n - first);
  }
};

// `list.starts` must have been written.
CKTUNE_INLINE void write_row_tiles(const RowTiles& list) {
  int used = 0;
  for (int expert = 0; expert < list.experts; ++expert) {
    const int start = list.starts[expert], end = list.starts[expert + 1];
    for (int row = start; row < end; row += kRows)
      list.tiles[used++] = {expert, row, smaller(kRows, end - row), end - start};
  }
  while (used < list.capacity) list.tiles[used++] = {};
}

#if !defined(CKTUNE_EXPERT_LAYER)

// Each offset is raised to the largest before it, and kept within the rows.
CKTUNE_KERNEL list_group_tiles(const int* offsets, RowTiles list, int rows) {
  list.starts[0] = 0;
  for (int group = 0; group < list.experts; ++group)
    list.starts[group + 1] = smaller(larger(offsets[group], list.starts[group]), rows);
  write_row_tiles(list);
}
CKTUNE_EXPORT(list_group_tiles)

CKTUNE_KERNEL grouped_product(Dense a, Weights b, Element* c, RowTiles list, i64 n, i64 k) {
  const Columns columns(n);
  const RowTile tile = list.tiles[columns.part];
  if (tile.rows == 0) return;
  const Scratch& product = multiply(
      tile.rows, columns.count, 0, k,
      [&](int row, i64 at, i64 count) { return a.vector_at(0, tile.first_row + row, at, count); },
      [&](int column, i64 at, i64 count) {
        return b.vector_at(tile.expert, columns.first + column, at, count);
      });
  for (int row = 0; row < tile.rows; ++row)
    store_line(c + (tile.first_row + row) * n + columns.first, product.sums[row], columns.count);
}
CKTUNE_EXPORT(grouped_product)

CKTUNE_KERNEL weight_gradient(Dense a, Dense b, Element* c, RowTiles list, i64 m, i64 n) {
  const Columns columns(n);
  const i64 down = ceil_div<i64>(m, kRows);
  const i64 group = columns.part / down, first_row = columns.part % down * kRows;
  const int rows = smaller<i64>(kRows, m - first_row);
  const Scratch& product = multiply(
      rows, columns.count, list.starts[group], list.starts[group + 1],
      [&](int row, i64 at, i64 count) { return a.vector_at(0, first_row + row, at, count); },
      [&](int column, i64 at, i64 count) {
        return b.vector_at(0, columns.first + column, at, count);
      });
  Element* corner = c + (group * m + first_row) * n + columns.first;
  for (int row = 0; row < rows; ++row)
    store_line(corner + row * n, product.sums[row], columns.count);
}
CKTUNE_EXPORT(weight_gradient)

#else

// A counting sort. `first_tiles` serves as each expert's next row.
CKTUNE_KERNEL sort_slots(const int* ids, int* slot_of_row, RowTiles list, int slots) {
  const auto is_here = [&](int slot) { return ids[slot] >= 0 && ids[slot] < list.experts; };
  for (int expert = 0; expert <= list.experts; ++expert) list.starts[expert] = 0;
  for (int slot = 0; slot < slots; ++slot) {
    if (is_here(slot)) ++list.starts[ids[slot] + 1];
  }
  int* next_rows = list.first_tiles;
  for (int expert = 0; expert < list.experts; ++expert) {
    next_rows[expert] = list.starts[expert];
    list.starts[expert + 1] += list.starts[expert];
  }
  for (int slot = 0; slot < slots; ++slot) {
    if (is_here(slot)) slot_of_row[next_rows[ids[slot]]++] = slot;
  }
  write_row_tiles(list);
}
CKTUNE_EXPORT(sort_slots)

// The tile's columns are a gate's and an up projection's in turn, however the weights hold them.
CKTUNE_KERNEL project_up(Dense x, Weights w1, const Element* bias, Element* activated,
                         const int* slot_of_row, RowTiles list, i64 top_k, i64 hidden,
                         i64 intermediate, i64 interleaved) {
  const Columns columns(2 * intermediate);
  const RowTile tile = list.tiles[columns.part];
  if (tile.rows == 0) return;
  const auto line_of = [&](int column) {
    const i64 place = columns.first + column;
    return interleaved ? place : place % 2 * intermediate + place / 2;
  };
  const Scratch& product = multiply(
      tile.rows, columns.count, 0, hidden,
      [&](int row, i64 at, i64 count) {
        return x.vector_at(0, slot_of_row[tile.first_row + row] / top_k, at, count);
      },
      [&](int column, i64 at, i64 count) {
        return w1.vector_at(tile.expert, line_of(column), at, count);
      });
  float biases[kColumns], values[kColumns] = {};
  for (int column = 0; column < columns.count; ++column)
    biases[column] = bias_at(bias, tile.expert * 2 * intermediate + line_of(column));
  for (int row = 0; row < tile.rows; ++row) {
    const float* sums = product.sums[row];
    for (int i = 0; i < columns.count; i += 2)
      values[i / 2] = gated(sums[i] + biases[i], sums[i + 1] + biases[i + 1]);
    store_line(activated + (tile.first_row + row) * intermediate + columns.first / 2, values,
               columns.count / 2);
  }
}
CKTUNE_EXPORT(project_up)

// Each weighted row goes to its slot's place in `terms`.
CKTUNE_KERNEL project_down(Dense activated, Weights w2, const Element* bias, const float* weights,
                           Element* terms, const int* slot_of_row, RowTiles list, i64 hidden,
                           i64 intermediate) {
  const Columns columns(hidden);
  const RowTile tile = list.tiles[columns.part];
  if (tile.rows == 0) return;
  const Scratch& product = multiply(
      tile.rows, columns.count, 0, intermediate,
      [&](int row, i64 at, i64 count) {
        return activated.vector_at(0, tile.first_row + row, at, count);
      },
      [&](int column, i64 at, i64 count) {
        return w2.vector_at(tile.expert, columns.first + column, at, count);
      });
  float biases[kColumns], values[kColumns] = {};
  for (int column = 0; column < columns.count; ++column)
    biases[column] = bias_at(bias, tile.expert * hidden + columns.first + column);
  for (int row = 0; row < tile.rows; ++row) {
    const i64 slot = slot_of_row[tile.first_row + row];
    for (int i = 0; i < columns.count; ++i)
      values[i] = weights[slot] * (product.sums[row][i] + biases[i]);
    store_line(terms + slot * hidden + columns.first, values, columns.count);
  }
}
CKTUNE_EXPORT(project_down)

// A block for each token.
CKTUNE_KERNEL sum_terms(const Element* terms, const int* ids, Element* y, i64 experts, i64 top_k,
                        i64 hidden) {
  const i64 token = host::this_block.index;
  for (i64 column = 0; column < hidden; column += kLanes) {
    Vector sum = {};
    for (i64 slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      if (ids[slot] < 0 || ids[slot] >= experts) continue;
      sum += load_first(terms + slot * hidden + column, hidden - column);
    }
    store_first(y + token * hidden + column, sum, hidden - column);
  }
}
CKTUNE_EXPORT(sum_terms)

#endif

}  // namespace cpu
