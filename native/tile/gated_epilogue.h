// The epilogue of an expert layer's first product. It adds the biases, and combines each pair of
// sums by gated(), which cktune/kernels/experts/gate.py defines ahead of this file.
#pragma once
#include "tile/epilogue.h"
#include "tile/line_map.h"

#if defined(CKTUNE_EXPERT_LAYER)

namespace tile {

// The gate's results, from a tile's first row on. Their rows are padded to whole vectors.
struct GatedRows {
  Element* first_row;
  i64 pitch;
  u32 rows;
  u32 first_column;  // Of the product, which has two for each result.
  u32 intermediate;
  const Element* bias;  // The expert's.

  // With interleaved weights the gate's sums and the up projection's alternate. Otherwise LineMap
  // has put a run of each side by side.
  CKTUNE_INLINE float result(const Pack<Sum, 2 * kGateRun>& sums, u32 first_result, int i) const {
    float gate = sums.at[kInterleaved ? 2 * i : i];
    float up = sums.at[kInterleaved ? 2 * i + 1 : kGateRun + i];
    if constexpr (kBias) {
      const u32 index = smaller(first_result + i, intermediate - 1);
      gate += widen(load_global<Element>(bias + (kInterleaved ? 2 * index : index)));
      up +=
          widen(load_global<Element>(bias + (kInterleaved ? 2 * index + 1 : intermediate + index)));
    }
    return gated(gate, up);
  }
};

CKTUNE_INLINE void store_run(const GatedRows& to, u32 row, u32 column,
                             const Pack<Sum, 2 * kGateRun>& sums) {
  const u32 first_result = (to.first_column + column) / 2;
  if (row >= to.rows || first_result >= to.intermediate) return;
  Pack<Element, kGateRun> results;
  CKTUNE_UNROLL
  for (int i = 0; i < kGateRun; ++i) narrow(results.at[i], to.result(sums, first_result, i));
  store_global(to.first_row + row * to.pitch + first_result, results);
}

}  // namespace tile

#endif
