// How consumers multiply from the ring, with both operands in shared memory.
#pragma once
#include "hopper/stage_ring.h"

namespace hopper {

// The descriptors of the ring's present stage. By default, making one waits until it has landed.
template <class Config>
struct Stage {
  using RowTile = typename StageRing<Config>::RowTile;
  using ColumnTile = typename StageRing<Config>::ColumnTile;
  static constexpr int kSlabs = Config::kTileK / RowTile::kLineElements;
  static_assert(RowTile::kLineElements == ColumnTile::kLineElements,
                "wgmma takes operands of one width from shared memory");

  u64 rows, columns;

  CKTUNE_INLINE Stage(const StageRing<Config>& ring, WarpgroupOffset<Config> offset,
                      bool waits = true)
      : rows(RowTile::descriptor(ring.row_tile()) + RowTile::advance(offset.mma, 0)),
        columns(ColumnTile::descriptor(ring.column_tile()) +
                offset.column * ColumnTile::kLineBytes / 16) {
    if (waits) ring.full().wait(ring.phase);
  }

  template <class Sums>
  CKTUNE_INLINE void multiply(Sums& sums, int mma, int step, bool accumulate) const {
    Config::wgmma(sums, rows + RowTile::advance(mma, step), columns + ColumnTile::advance(0, step),
                  accumulate);
  }

  template <class Sums>
  CKTUNE_INLINE void multiply(Sums& sums, bool accumulate) const {
    wgmma_fence();
    CKTUNE_UNROLL
    for (int step = 0; step < 4 * kSlabs; ++step) {
      CKTUNE_UNROLL
      for (int mma = 0; mma < Config::kMmasM; ++mma)
        multiply(sums[mma], mma, step, accumulate || step);
    }
    wgmma_commit();
  }
};

// One stage's wgmmas stay in flight while the next stage's are issued. `issued` is called when the
// last are. The sums have the shape of Accumulators, and the instruction's type.
template <class Config, class Sums, class Scheduler, class Issued>
CKTUNE_INLINE void multiply(Sums& sums, const Scheduler& scheduler, StageRing<Config>& ring,
                            WarpgroupOffset<Config> offset, int steps, Issued issued) {
  fence_operand(sums);
  Stage<Config>(ring, offset).multiply(sums, false);
  CKTUNE_NO_UNROLL
  for (int step = 1; step < steps; ++step) {
    const Barrier previous = ring.empty();
    ring.advance();
    Stage<Config>(ring, offset).multiply(sums, true);
    wgmma_wait<1>();
    release_stage<Config>(previous, scheduler);
  }
  issued();
  wgmma_wait<0>();
  fence_operand(sums);
  if constexpr (!Config::kKeepsLastStage) release_stage<Config>(ring.empty(), scheduler);
  ring.advance();
}

// For int8 with a floating-point C.
template <class Config, class Scheduler, class Issued>
CKTUNE_INLINE void multiply_and_convert(Accumulators<Config>& sums, const Scheduler& scheduler,
                                        StageRing<Config>& ring, WarpgroupOffset<Config> offset,
                                        int steps, Issued issued) {
  int32 whole[Config::kMmasM][4 * Config::kGroupsPerMma];
  multiply<Config>(whole, scheduler, ring, offset, steps, issued);
  for_each_group(sums, [&](auto* four, int mma, int group) {
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) four[i] = whole[mma][4 * group + i];
  });
}

// Makes two consumers take the tensor cores in turn.
struct OrderedBarrier {
  int consumer;

  CKTUNE_INLINE void wait() const { named_barrier_sync(1 + consumer, 256); }
  CKTUNE_INLINE void signal() const { named_barrier_arrive(2 - consumer, 256); }
};

}  // namespace hopper
