// Which tiles a block works on, and which steps of K.
#pragma once
#include "common/stream_k.h"
#include "hopper/accumulators.h"
#include "hopper/extent.h"

namespace hopper {

struct Tile {
  int batch, row, column;
};

// Hands out work items. A unit is one tile for each block of a cluster, and TMA clips any tile that
// hangs outside C.
template <class Config>
struct TileScheduler {
  static_assert(Config::kSplitK == 1 || !Config::kPersistent);
  static_assert(Config::kPersistent || !(Config::kPingPong || Config::kStreamK));
  static_assert(!kPhased || (Config::kSplitK == 1 && !Config::kStreamK && Config::kStagedStore));

  const Extent& extent;
  u32 unit_rows, unit_columns, units, all_steps;
  u32 cluster, cluster_row, cluster_column, slice;

  CKTUNE_INLINE TileScheduler(const Extent& extent, u32 block) : extent(extent) {
    unit_rows = ceil_div<u32>(extent.rows, Config::kTileM * Config::kClusterM);
    unit_columns = ceil_div<u32>(extent.columns, Config::kTileN * Config::kClusterN);
    units = unit_rows * unit_columns * extent.batches;
    all_steps = ceil_div<u32>(extent.depth, Config::kTileK);
    cluster = block / Config::kClusterBlocks;
    cluster_row = block % Config::kClusterM;
    cluster_column = block / Config::kClusterM % Config::kClusterN;
    slice = Config::kSplitInMemory ? cluster / units
                                   : block % Config::kClusterBlocks / Config::kMulticastBlocks;
  }

  CKTUNE_INLINE static u32 clusters() { return gridDim.x / Config::kClusterBlocks; }
  CKTUNE_INLINE StreamK stream_k() const { return {units, all_steps, clusters(), cluster}; }

  // A phase that no tap reaches still takes a step, of zeros.
  CKTUNE_INLINE u32 steps_of(u32 unit) const {
    if constexpr (!kPhased) return all_steps;
    const u32 depth = extent.window(unit / (unit_rows * unit_columns)).depth(extent.depth);
    return larger(1u, ceil_div<u32>(depth, Config::kTileK));
  }

  CKTUNE_INLINE WorkItem first() const {
    if constexpr (kPhased) return {cluster, 0, steps_of(cluster)};
    if constexpr (Config::kStreamK) return stream_k().first();
    const EvenSplit slices{all_steps, Config::kSplitK};
    return {Config::kSplitInMemory ? cluster % units : cluster, slices.begin(slice),
            slices.size(slice)};
  }

  CKTUNE_INLINE WorkItem next(WorkItem item) const {
    if constexpr (Config::kStreamK) return stream_k().next(item);
    const u32 unit = item.unit + clusters();
    return {unit, 0, Config::kPersistent && unit < units ? steps_of(unit) : 0};
  }

  CKTUNE_INLINE u32 rank_of(u32 row, u32 column) const {
    return (Config::kSplitInCluster ? slice * Config::kMulticastBlocks : 0) +
           column * Config::kClusterM + row;
  }

  // Units run down strips of kStripUnits rows, so that the tiles in flight form a near-square
  // that shares its operands in L2. Odd strips run backwards, to start on what is still there.
  CKTUNE_INLINE Tile tile(u32 unit) const {
    // Each division delays a short kernel's first loads, so none is done whose result is known.
    const u32 batch_size = unit_rows * unit_columns;
    const u32 batch = unit < batch_size ? 0 : unit / batch_size;
    const u32 in_batch = unit - batch * batch_size;
    if (unit_columns == 1) return tile_at(batch, in_batch, 0);
    if (unit_rows == 1) return tile_at(batch, 0, in_batch);
    const u32 strip_size = Config::kStripUnits * unit_columns;
    const u32 strip = in_batch < strip_size ? 0 : in_batch / strip_size;
    const u32 in_strip = in_batch - strip * strip_size;
    const u32 height = smaller<u32>(Config::kStripUnits, unit_rows - strip * Config::kStripUnits);
    const u32 row = strip * Config::kStripUnits + in_strip % height;
    const u32 column = strip % 2 ? unit_columns - 1 - in_strip / height : in_strip / height;
    return tile_at(batch, row, column);
  }

  // `row` and `column` count units.
  CKTUNE_INLINE Tile tile_at(u32 batch, u32 row, u32 column) const {
    return {int(batch),
            smaller(int(row * Config::kClusterM + cluster_row) * Config::kTileM, extent.last_row),
            smaller(int(column * Config::kClusterN + cluster_column) * Config::kTileN,
                    extent.last_column)};
  }
};

// Finding a tile takes three divisions, during which the tensor cores would idle. So each lane of a
// consumer warp finds one of the next 32. It is for units that lie a fixed number apart.
template <class Config>
struct UpcomingTiles {
  Tile own = {};
  u32 taken = 0;

  CKTUNE_INLINE Tile take(const TileScheduler<Config>& scheduler, u32 unit) {
    const u32 stride = (Config::kPingPong ? 2 : 1) * scheduler.clusters();
    const u32 holder = taken++ % 32;
    if (holder == 0) own = scheduler.tile(unit + lane() * stride);
    const auto of_holder = [&](int value) { return int(__shfl_sync(~0u, value, holder)); };
    return {of_holder(own.batch), of_holder(own.row), of_holder(own.column)};
  }
};

}  // namespace hopper
