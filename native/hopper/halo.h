// A convolution whose stage serves a whole row of the filter. The taps of that row read the same
// pixels, one apart, so a stage holds them once, with a halo after the tile's own, and each tap's
// wgmmas start a line further on. The swizzle acts on addresses, so any line can be the first.
//
// A row of positions then needs room for its halo. The spare positions that make it are multiplied
// like the others, and left out when C is stored.
#pragma once
#include "hopper/main_loop.h"

namespace hopper {

#if CKTUNE_HALO

// Where a step's loads begin along the implicit K, and the distance from one tap to the next. Taps
// go in the order of their pixels, which for bwd_data is backwards.
template <class Config>
CKTUNE_INLINE Depth depth_with_halo(const Window& window, u32 k) {
  const int channels = window.channels.value, channel = window.channels.take(k);
  const int first = k * (Config::kHalo + 1) * channels + channel;
  if constexpr (kBRowMajor) return {first + Config::kHalo * channels, -channels};
  return {first, channels};
}

// One wgmma's depth of every tap. The pixels' tile moves by lines, and the filters' by slabs.
template <class Config>
CKTUNE_INLINE void multiply_taps(Accumulators<Config>& sums, Stage<Config> stage, bool accumulate) {
  using RowTile = typename Stage<Config>::RowTile;
  using ColumnTile = typename Stage<Config>::ColumnTile;
  constexpr u32 kLine = RowTile::kLineBytes / 16;
  wgmma_fence();
  CKTUNE_UNROLL
  for (int tap = 0; tap <= Config::kHalo; ++tap) {
    CKTUNE_UNROLL
    for (int mma = 0; mma < Config::kMmasM; ++mma)
      stage.multiply(sums[mma], mma, 0, accumulate || tap);
    stage.rows += Config::kSwapped ? RowTile::advance(0, 4) : kLine;
    stage.columns += Config::kSwapped ? kLine : ColumnTile::advance(0, 4);
  }
}

// A tap's channels are padded to whole lines. The wgmmas that would see only that are left out.
template <class Config>
struct HaloSteps {
  const Extent& extent;
  u32 channel;

  CKTUNE_INLINE HaloSteps(const Extent& extent, u32 first_step)
      : extent(extent), channel(extent.all.channels.remainder(first_step * Config::kTileK)) {}

  CKTUNE_INLINE void operator()(Accumulators<Config>& sums, Stage<Config> stage, bool accumulate) {
    const u32 end = smaller(channel + Config::kTileK, extent.gathered_channels);
    CKTUNE_NO_UNROLL
    do {
      multiply_taps<Config>(sums, stage, accumulate);
      stage.rows += Stage<Config>::RowTile::advance(0, 1);
      stage.columns += Stage<Config>::ColumnTile::advance(0, 1);
      accumulate = true;
      channel += 16;
    } while (channel < end);
    wgmma_commit();
    if (end == extent.gathered_channels) channel = 0;
  }
};

#endif

}  // namespace hopper
