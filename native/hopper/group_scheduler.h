// Which tiles of a grouped product a block works on. The weights are wgmma's rows, and a group's
// tokens its columns.
#pragma once
#include "common/global.h"
#include "experts/row_tiles.h"

namespace hopper {

struct GroupTile {
  int group;
  int first_row;            // Of the group's weights.
  int first_token, tokens;  // In the sorted order.
};

template <class Config>
struct GroupScheduler {
  // A group's tiles run down strips of this many tiles of tokens, so that those in flight share
  // both weights and tokens in L2.
  static constexpr u32 kStripTiles = 16;

  const experts::RowTiles& token_tiles;
  u32 weight_tiles, count;

  CKTUNE_INLINE GroupScheduler(const experts::RowTiles& token_tiles, int weight_rows)
      : token_tiles(token_tiles),
        weight_tiles(ceil_div(weight_rows, Config::kTileM)),
        count(token_tiles.count() * weight_tiles) {}

  // A group's tokens are shared evenly among its tiles. A short last tile would stream all the
  // weights again for very little work.
  CKTUNE_INLINE GroupTile tile(u32 index) const {
    const experts::RowTile listed = token_tiles.at(index / weight_tiles);
    const u32 weight_tile = index % weight_tiles;
    if (listed.expert_rows <= Config::kTileN)
      return {listed.expert, int(weight_tile * Config::kTileM), listed.first_row, listed.rows};

    const int start = token_tiles.start(listed.expert);
    const u32 tiles = ceil_div<u32>(listed.expert_rows, Config::kTileN);
    const u32 place = u32(listed.first_row - start) / Config::kTileN;
    const u32 strip_start = place / kStripTiles * kStripTiles;
    const u32 strip_tiles = smaller(kStripTiles, tiles - strip_start);
    const u32 in_strip = (place - strip_start) * weight_tiles + weight_tile;
    const u32 widths = ceil_div<u32>(listed.expert_rows, tiles * Config::kWidthStep);
    const int share = smaller<int>(widths * Config::kWidthStep, Config::kTileN);
    const int before = (strip_start + in_strip % strip_tiles) * share;
    return {listed.expert, int(in_strip / strip_tiles * Config::kTileM), start + before,
            smaller(share, listed.expert_rows - before)};
  }
};

}  // namespace hopper
