// Which line of a matrix in memory each row of A, or each column of B, is.
#pragma once
#include "common/global.h"

namespace tile {

// How many adjacent columns of the gate's projection are followed by as many of the up projection.
constexpr u32 kGateRun = 8;

// By default the lines are in order.
struct LineMap {
  // An expert's rows are its tokens, each found through the slot of one of its top_k choices.
  const u32* slots = nullptr;
  u32 top_k = 1;
  // Where the gate's and the up projection's weights are two halves of this many lines, runs of
  // each take turns. So a tile has both factors of its outputs.
  u32 half = 0;

  CKTUNE_INLINE u32 at(u32 line) const {
    if (slots) return load_global<u32>(slots + line) / top_k;
    if (!half) return line;
    return line / kGateRun % 2 * half + smaller(place_in_half(line), half - 1);
  }

  CKTUNE_INLINE static u32 place_in_half(u32 line) {
    return line / (2 * kGateRun) * kGateRun + line % kGateRun;
  }
};

}  // namespace tile
