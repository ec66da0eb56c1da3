// Which tiles a block works on, and which steps of K.
#pragma once
#include "common/shares.h"
#include "common/window.h"

namespace hopper {

// Cooperative consumers divide a tile's rows, or stand abreast and divide its columns. Ping-pong
// ones take whole tiles in turn, so that one's epilogue overlaps the other's multiplications.
constexpr int kTileConsumers = kPingPong ? 1 : kConsumers;
constexpr int kTileColumns = kAbreast * kColumns;
constexpr int kTileWarps = 4 * kTileConsumers;
constexpr int kMulticastBlocks = kClusterRows * kClusterColumns;
constexpr bool kSplitInCluster = kSplitK > 1 && !kSplitInMemory;
constexpr int kClusterBlocks = kMulticastBlocks * (kSplitInCluster ? kSplitK : 1);
static_assert(kRows * kAbreast == 64 * kBands * kTileConsumers);
static_assert(kSplitK == 1 || !kPersistent);
static_assert(kPersistent || !(kPingPong || kStreamK));
static_assert(!kPhased || (kSplitK == 1 && !kStreamK && !kSwapped && kStagedStore));

// The problem in wgmma's terms.
struct Extent {
  int rows, columns, depth, batches;
  int last_row, last_column;        // Where the plan lets the last tiles start.
  int row_batches, column_batches;  // Masks for the batch index: zero for a broadcast operand.
  u32 step_bytes;                   // What lands in a stage.
#if defined(CKTUNE_CONVOLUTION)
  Window all;
  const Stored *a, *b;  // For hopper/recompute.h, which does without TMA.

  CKTUNE_INLINE Window window(u32 batch) const { return all.of_batch(batch); }
#else
  CKTUNE_INLINE Window window(u32) const { return {}; }
#endif
};

struct Tile {
  int batch, row, column;
};

// Where a consumer's part of a tile begins.
struct Part {
  int band, column;

  CKTUNE_INLINE explicit Part(int consumer)
      : band(kPingPong || kAbreast > 1 ? 0 : consumer * kBands),
        column(kAbreast > 1 ? consumer * kColumns : 0) {}
};

// The unit is a cluster's worth of tiles, and TMA clips any that hang outside C.
struct Schedule {
  const Extent& extent;
  u32 unit_rows, unit_columns, units, all_steps;
  u32 cluster, cluster_row, cluster_column, slice;

  CKTUNE_INLINE Schedule(const Extent& extent, u32 block) : extent(extent) {
    unit_rows = ceil_div<u32>(extent.rows, kRows * kClusterRows);
    unit_columns = ceil_div<u32>(extent.columns, kTileColumns * kClusterColumns);
    units = unit_rows * unit_columns * extent.batches;
    all_steps = ceil_div<u32>(extent.depth, kDepth);
    cluster = block / kClusterBlocks;
    cluster_row = block % kClusterRows;
    cluster_column = block / kClusterRows % kClusterColumns;
    slice = kSplitInMemory ? cluster / units : block % kClusterBlocks / kMulticastBlocks;
  }

  CKTUNE_INLINE static u32 clusters() { return gridDim.x / kClusterBlocks; }
  CKTUNE_INLINE StreamK stream() const { return {units, all_steps, clusters(), cluster}; }

  // A phase that no tap reaches still takes a step, of zeros.
  CKTUNE_INLINE u32 steps_of(u32 unit) const {
    if constexpr (!kPhased) return all_steps;
    const u32 depth = extent.window(unit / (unit_rows * unit_columns)).depth(extent.depth);
    return larger(1u, ceil_div<u32>(depth, kDepth));
  }

  CKTUNE_INLINE Piece first() const {
    if constexpr (kPhased) return {cluster, 0, steps_of(cluster)};
    if constexpr (kStreamK) return stream().first();
    const Shares slices{all_steps, kSplitK};
    return {kSplitInMemory ? cluster % units : cluster, slices.begin(slice), slices.size(slice)};
  }

  CKTUNE_INLINE Piece after(Piece piece) const {
    if constexpr (kStreamK) return stream().after(piece);
    const u32 unit = piece.unit + clusters();
    return {unit, 0, kPersistent && unit < units ? steps_of(unit) : 0};
  }

  CKTUNE_INLINE u32 rank_of(u32 row, u32 column) const {
    return (kSplitInCluster ? slice * kMulticastBlocks : 0) + column * kClusterRows + row;
  }

  // Units run down strips of kStripUnits rows, so that the tiles in flight form a near-square
  // that shares its operands in L2. Odd strips run backwards, to start on what is still there.
  CKTUNE_INLINE Tile tile(u32 unit) const {
    // A single line of units needs none of the divisions, which would delay a short kernel's loads.
    if (extent.batches == 1 && unit_rows == 1) return tile_at(0, 0, unit);
    if (extent.batches == 1 && unit_columns == 1) return tile_at(0, unit, 0);
    const u32 batch = unit / (unit_rows * unit_columns);
    const u32 in_batch = unit % (unit_rows * unit_columns);
    const u32 strip = in_batch / (kStripUnits * unit_columns);
    const u32 in_strip = in_batch % (kStripUnits * unit_columns);
    const u32 height = smaller<u32>(kStripUnits, unit_rows - strip * kStripUnits);
    const u32 row = strip * kStripUnits + in_strip % height;
    const u32 column = strip % 2 ? unit_columns - 1 - in_strip / height : in_strip / height;
    return tile_at(batch, row, column);
  }

  // `row` and `column` count units.
  CKTUNE_INLINE Tile tile_at(u32 batch, u32 row, u32 column) const {
    return {
        int(batch), smaller(int(row * kClusterRows + cluster_row) * kRows, extent.last_row),
        smaller(int(column * kClusterColumns + cluster_column) * kTileColumns, extent.last_column)};
  }
};

}  // namespace hopper
