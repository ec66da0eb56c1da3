// Storing a tile's sums, and in bwd_data recomputing the NaNs among them. See common/border_taps.h.
#pragma once
#include "common/border_taps.h"
#include "tile/epilogue.h"

namespace tile {

// Which sums a block stores: a tile's corner in the product, and the elements of K that they cover.
struct Origin {
  const Element* a;  // The whole operands.
  Weights b;
  const Window& all;
  u32 columns;  // Of the product.
  u32 batch, row, column, begin, end;
};

#if defined(CKTUNE_CONVOLUTION)

// The first row of instruction tiles has all of this lane's columns.
CKTUNE_INLINE bool has_non_finite_column(const Wave& wave) {
  NonFiniteCheck check;
  CKTUNE_UNROLL
  for (int j = 0; j < kColumnRepeats; ++j) {
    CKTUNE_UNROLL
    for (int e = 0; e < Instruction::kSums; e += 2)
      check.add(wave.sums[0][j][e], wave.sums[0][j][e + 1]);
  }
  return check.found();
}

// It reads this lane's elements back from memory, so that the sums need not stay in registers.
template <class Target>
CKTUNE_INLINE void recompute_nans(const Wave& wave, const Target& c, const Origin& origin) {
  constexpr int kEach = Instruction::kSums;
  const Window window = origin.all.of_batch(opaque(origin.batch));
  const BackwardDataTerms terms{origin.a,       origin.b,     window,    window.group(origin.batch),
                                origin.columns, origin.begin, origin.end};
  const auto load = [](const Element* from) { return widen(load_global<Element>(from)); };
  const u32 lane = opaque(wave.lane);
  CKTUNE_NO_UNROLL
  for (int i = 0; i < kRowRepeats * kColumnRepeats * kEach; ++i) {
    const u32 row =
        wave.row + i / kEach / kColumnRepeats * kWarpSide + Instruction::row(lane, i % kEach);
    const u32 column =
        wave.column + i / kEach % kColumnRepeats * kWarpSide + Instruction::column(lane, i % kEach);
    auto* line = row < c.rows && column < c.columns ? c.line(row) : nullptr;
    if (!line) continue;
    auto value = load_global<typename Target::Stored>(line + column);
    if (!is_nan(widen(value))) continue;
    narrow(value, terms.sum(origin.row + row, origin.column + column, load));
    store_global(line + column, value);
  }
}

#endif

template <class Target>
CKTUNE_INLINE void store_and_recompute(const Wave& wave, const Target& c, const Origin& origin) {
#if defined(CKTUNE_CONVOLUTION)
  if constexpr (kBackwardData) {
    const bool suspect = has_non_finite_column(wave) && has_taps_outside(origin.all);
    store(wave, c);
    if constexpr (kShuffle) wave_sync();  // Other lanes stored this one's sums.
    if (__builtin_expect(suspect, false)) recompute_nans(wave, c, origin);
    return;
  }
#endif
  store(wave, c);
}

}  // namespace tile
