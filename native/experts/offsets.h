// Reading a grouped GEMM's offsets, which may hold anything. Each is raised to the largest before
// it and kept within the rows, so groups never overlap and never leave the operands.
#pragma once
#include "common/overlap.h"
#include "experts/tile_listing.h"

namespace experts {

// One block. `rows` is how many the offsets divide.
CKTUNE_KERNEL_OF(kSortThreads) list_group_tiles(const int* offsets, RowTiles list, int rows) {
  release_next_kernel();
  const TileMemory memory(list.experts);
  const SharedWords ends{memory.end};
  wait_for_previous_kernel();
  for_each_in_block(list.experts, [&](int group) {
    ends.set(group, smaller(larger(load_global<int>(offsets + group), 0), rows));
  });
  block_sync();
  exclusive_scan(
      list.experts, [&](int group) { return ends.get(group); },
      [](u32 a, u32 b) { return larger(a, b); }, memory.segments, memory.starts);
  write_row_tiles(list, memory.starts, memory.segments, memory.first_tiles);
}
CKTUNE_EXPORT(list_group_tiles)

struct RowRange {
  int begin, end;
};

// One group's rows, straight from the offsets. They lie within `rows`, but where offsets fall two
// groups may overlap. So it suits the weight gradient, which only reads the rows.
CKTUNE_INLINE RowRange rows_of_group(const int* offsets, int group, int rows) {
  const int before = group == 0 ? 0 : load_global<int>(offsets + group - 1);
  const int begin = smaller(larger(before, 0), rows);
  return {begin, smaller(larger(load_global<int>(offsets + group), begin), rows)};
}

}  // namespace experts
