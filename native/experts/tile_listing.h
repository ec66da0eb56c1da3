// Writing a RowTiles on a GPU, once each expert's first row is known.
#pragma once
#include "experts/row_tiles.h"
#include "experts/shared.h"

namespace experts {

// Every block of the grid calls it with the same `starts`, and writes a share. `segments` and
// `first_tiles` are its own to use.
CKTUNE_INLINE void write_row_tiles(const RowTiles& list, SharedWords starts, SharedWords segments,
                                   SharedWords first_tiles) {
  const auto rows_of = [&](int expert) { return starts.get(expert + 1) - starts.get(expert); };
  const u32 height = list.height;
  for_each_in_block(list.experts, [&](int expert) {
    first_tiles.set(list.experts + 1 + expert, (rows_of(expert) + height - 1) / height);
  });
  block_sync();
  exclusive_scan(
      list.experts, [&](int expert) { return first_tiles.get(list.experts + 1 + expert); },
      [](u32 a, u32 b) { return a + b; }, segments, first_tiles);
  if (block_index() == block_count() - 1) {
    for_each_in_block(list.experts + 1, [&](int expert) {
      store_global<int>(list.starts + expert, starts.get(expert));
      store_global<int>(list.first_tiles + expert, first_tiles.get(expert));
    });
  }
  const u32 used = first_tiles.get(list.experts), step = block_count() * kSortThreads;
  for (u32 index = block_index() * kSortThreads + thread_index(); index < u32(list.capacity);
       index += step) {
    RowTile tile{};
    if (index < used) {
      // The last expert whose first tile is not beyond this one. It cannot be an empty one.
      for (int last = list.experts - 1; tile.expert < last;) {
        const int middle = (tile.expert + last + 1) / 2;
        if (first_tiles.get(middle) <= index) {
          tile.expert = middle;
        } else {
          last = middle - 1;
        }
      }
      const int rows_before = (index - first_tiles.get(tile.expert)) * height;
      tile.first_row = starts.get(tile.expert) + rows_before;
      tile.expert_rows = rows_of(tile.expert);
      tile.rows = smaller(list.height, tile.expert_rows - rows_before);
    }
    store_global(list.tiles + index, tile);
  }
}

// The arrays that both kernels have. `end` is the first word that is free.
struct TileMemory {
  SharedWords segments, starts, first_tiles;
  u32 end;

  CKTUNE_INLINE explicit TileMemory(u32 experts)
      : segments{0},
        starts{kScanWords},
        first_tiles{kScanWords + experts + 1},  // Each expert's number of tiles follows these.
        end{kScanWords + 3 * experts + 2} {}
};

}  // namespace experts
