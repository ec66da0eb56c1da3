// Which line of a matrix in memory each row of A, or each column of B, is.
#pragma once
#include "common/global.h"

namespace tile {

// How many adjacent columns of the gate's projection are followed by as many of the up projection.
constexpr int kGateRun = 8;

// By default the lines are in order.
struct LineMap {
  const u32* list = nullptr;  // Of an expert's tokens.
  // Where the gate's and the up projection's weights are two halves of this many lines, runs of
  // each take turns. So a tile has both factors of its outputs.
  u32 half = 0;

  CKTUNE_INLINE u32 at(u32 line) const {
    if (list) return load_global<u32>(list + line);
    if (!half) return line;
    return line / kGateRun % 2 * half + smaller(place_in_half(line), half - 1);
  }

  CKTUNE_INLINE static u32 place_in_half(u32 line) {
    return line / (2 * kGateRun) * kGateRun + line % kGateRun;
  }
};

}  // namespace tile
