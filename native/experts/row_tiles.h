// Where each expert's rows lie, and the tiles that cover them. A product kernel reads these after
// sort.h has sorted an expert layer's slots, or offsets.h has read a grouped GEMM's offsets.
// cktune/kernels/experts/routing.py lays them out in the workspace.
#pragma once
#include "common/global.h"

namespace experts {

// From 1 to the tile's height of one expert's rows. An unused entry is all zeros.
struct alignas(16) RowTile {
  int expert, first_row, rows;
  int expert_rows;  // All that the expert has, for a kernel that groups its tiles.
};

struct RowTiles {
  // Expert e has the rows from starts[e] up to starts[e + 1].
  int* starts;
  // Expert e has the tiles from first_tiles[e] up to first_tiles[e + 1].
  int* first_tiles;
  // In the order of their rows. There are `capacity`, which is enough for any routing.
  RowTile* tiles;
  int experts, height, capacity;

  // How many are used.
  CKTUNE_INLINE int count() const { return load_global<int>(first_tiles + experts); }
  CKTUNE_INLINE int start(int expert) const { return load_global<int>(starts + expert); }
  CKTUNE_INLINE RowTile at(int index) const { return load_global<RowTile>(tiles + index); }
};

}  // namespace experts
