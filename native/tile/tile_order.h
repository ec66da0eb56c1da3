// Which tile of C each block computes.
#pragma once
#include "common/platform.h"

namespace tile {

struct Work {
  u32 batch, slice, row, column;
};

// One AMD architecture's products and partitions differ in their dies, so the device overwrites
// this value before it loads the code.
#if defined(__HIP__)
extern "C" {
__attribute__((constant, used)) u32 cktune_dies = kDies;
}
#else
constexpr u32 cktune_dies = kDies;
#endif

// Blocks go to the dies in turn, and each die has an L2 of its own. So a die gets a contiguous run
// of the work, which goes down strips of tiles: those in flight then share their operands.
CKTUNE_INLINE Work locate(u32 index, u32 count, u32 tile_rows, u32 tile_columns) {
  constexpr u32 kStrip = 8;
  const u32 dies = kDies > 1 ? cktune_dies : 1;
  const u32 die = index % dies;
  const u32 order = die * (count / dies) + smaller(die, count % dies) + index / dies;
  const u32 part = order / (tile_rows * tile_columns), in_part = order % (tile_rows * tile_columns);
  const u32 strip = in_part / tile_columns / kStrip;
  const u32 in_strip = in_part - strip * kStrip * tile_columns;
  const u32 height = smaller(kStrip, tile_rows - strip * kStrip);
  return {part / kSplitK, part % kSplitK, (strip * kStrip + in_strip % height) * kRows,
          in_strip / height * kColumns};
}

}  // namespace tile
