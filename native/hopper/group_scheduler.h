// Which tiles of a grouped product a block works on. The weights are wgmma's rows, and a group's
// tokens its columns.
#pragma once
#include "common/global.h"
#include "common/stream_k.h"
#include "experts/row_tiles.h"

namespace hopper {

struct GroupTile {
  int group;
  int first_row;            // Of the group's weights.
  int first_token, tokens;  // In the sorted order.
};

// The blocks of a cluster take the same weights, and neighbouring tiles of one group's tokens.
// Those tiles together are a unit of work, and one entry of the list of tiles.
template <class Config>
struct GroupScheduler {
  static constexpr u32 kBlocks = Config::kClusterN;
  static constexpr int kUnitTokens = kBlocks * Config::kTileN;
  // A group's units run down strips of this many along the tokens, so that those in flight share
  // both weights and tokens in L2.
  static constexpr u32 kStripUnits = 8 / kBlocks;
  // Tiles take whole runs of this many tokens, which where possible is a step between wgmmas.
  static constexpr int kRun = Config::kTileN % Config::kWidthStep ? 8 : Config::kWidthStep;

  const experts::RowTiles& token_tiles;
  u32 weight_tiles, units;

  CKTUNE_INLINE GroupScheduler(const experts::RowTiles& token_tiles, int weight_rows)
      : token_tiles(token_tiles),
        weight_tiles(ceil_div(weight_rows, Config::kTileM)),
        units(token_tiles.count() * weight_tiles) {}

  CKTUNE_INLINE static u32 cluster() { return blockIdx.x / kBlocks; }
  CKTUNE_INLINE static u32 clusters() { return gridDim.x / kBlocks; }
  CKTUNE_INLINE static u32 rank() { return blockIdx.x % kBlocks; }
  CKTUNE_INLINE static u32 rank_of(u32, u32 column) { return column; }

  // This block's tile of a unit. In a cluster it may have no tokens. A group's tokens are shared
  // evenly among its tiles: a short last tile would stream all the weights for very little work.
  CKTUNE_INLINE GroupTile tile(u32 unit) const {
    const experts::RowTile listed = token_tiles.at(unit / weight_tiles);
    const u32 weight_tile = unit % weight_tiles;
    if (kBlocks == 1 && listed.expert_rows <= Config::kTileN)
      return {listed.expert, int(weight_tile * Config::kTileM), listed.first_row, listed.rows};

    const int start = token_tiles.start(listed.expert);
    const u32 count = ceil_div<u32>(listed.expert_rows, kUnitTokens);
    const u32 place = u32(listed.first_row - start) / kUnitTokens;
    const u32 strip_start = place / kStripUnits * kStripUnits;
    const u32 strip_units = smaller(kStripUnits, count - strip_start);
    const u32 in_strip = (place - strip_start) * weight_tiles + weight_tile;
    const EvenSplit runs{ceil_div<u32>(listed.expert_rows, kRun), count * kBlocks};
    const u32 token_tile = (strip_start + in_strip % strip_units) * kBlocks + rank();
    const int before = runs.begin(token_tile) * kRun;
    return {listed.expert, int(in_strip / strip_units * Config::kTileM), start + before,
            smaller<int>(runs.size(token_tile) * kRun, listed.expert_rows - before)};
  }
};

}  // namespace hopper
