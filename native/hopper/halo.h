// A convolution whose stage serves a whole row of the filter. The taps of that row read the same
// pixels, one apart, so a stage holds them once, with a halo after the tile's own, and each tap's
// wgmmas start a line further on. The swizzle acts on addresses, so any line can be the first.
//
// The last pixels that one row of the image reads must come before the next row's first. So each
// row has a few spare positions, which are multiplied like the others but never stored.
#pragma once
#include "common/stream_k.h"
#include "hopper/extent.h"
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
  wgmma_commit();
}

// The main loop. It goes through a stage 16 channels at a time, and so can leave out the wgmmas
// that would multiply only the zeros that pad a tap's channels to a whole line.
template <class Config, class Scheduler, class Issued>
CKTUNE_INLINE void multiply_with_halo(Accumulators<Config>& sums, const Scheduler& scheduler,
                                      StageRing<Config>& ring, WarpgroupOffset<Config> offset,
                                      WorkItem item, Issued issued) {
  const u32 channels = scheduler.extent.gathered_channels;
  u32 channel = scheduler.extent.all.channels.remainder(item.first_step * Config::kTileK);
  Barrier previous = ring.empty();
  fence_operand(sums);
  CKTUNE_NO_UNROLL
  for (u32 step = 0; step < item.steps; ++step) {
    Stage<Config> stage(ring, offset);
    const u32 begin = channel, end = smaller(begin + Config::kTileK, channels);
    CKTUNE_NO_UNROLL
    do {
      multiply_taps<Config>(sums, stage, step > 0 || channel > begin);
      wgmma_wait<1>();
      if (step > 0 && channel == begin) release_stage<Config>(previous, scheduler);
      stage.rows += Stage<Config>::RowTile::advance(0, 1);
      stage.columns += Stage<Config>::ColumnTile::advance(0, 1);
      channel += 16;
    } while (channel < end);
    if (end == channels) channel = 0;
    previous = ring.empty();
    ring.advance();
  }
  issued();
  wgmma_wait<0>();
  fence_operand(sums);
  release_stage<Config>(previous, scheduler);
}

#endif

}  // namespace hopper
