// The pipeline's ring of stages in shared memory, with a full and an empty barrier for each.
#pragma once
#include "hopper/accumulators.h"
#include "hopper/operand_tile.h"
#include "hopper/weight_blocks.h"

namespace hopper {

// A position in the ring. It carries on from one tile to the next. The stages start at `base`, and
// are followed by the epilogue's space, any block scales, and then the barriers.
template <class Config>
struct StageRing {
  using PlainRowTile =
      OperandTile<typename Config::RowElement, Config::kRowExtent, Config::kRowDepth,
                  Config::kRowsKMajor, Config::kClusterN, !Config::kSwapped>;
  using RowTile =
      typename Either<Config::kWeightBits == 0, PlainRowTile, WeightBlockTile<Config>>::Type;
  using ColumnTile =
      OperandTile<typename Config::ColumnElement, Config::kColumnExtent, Config::kColumnDepth,
                  Config::kColumnsKMajor, Config::kClusterM, Config::kSwapped>;
  static constexpr int kStages = Config::kStages;
  static constexpr int kStageBytes = RowTile::kBytes + ColumnTile::kBytes;
  static constexpr int kBytes = kStages * kStageBytes;

  u32 base;
  u32 stage = 0, phase = 0;

  CKTUNE_INLINE u32 epilogue_space() const { return base + kBytes; }
  CKTUNE_INLINE Barrier barrier(u32 i) const {
    return {epilogue_space() + Config::kEpilogueBytes + kStages * Config::kScaleBytes + 8 * i};
  }
  CKTUNE_INLINE u32 scales() const {
    return epilogue_space() + Config::kEpilogueBytes + stage * Config::kScaleBytes;
  }
  CKTUNE_INLINE Barrier full() const { return barrier(stage); }
  CKTUNE_INLINE Barrier empty() const { return barrier(kStages + stage); }
  CKTUNE_INLINE Barrier partials_landed() const { return barrier(2 * kStages); }
  CKTUNE_INLINE Barrier old_landed(u32 warp) const { return barrier(2 * kStages + 1 + warp); }
  CKTUNE_INLINE u32 row_tile() const { return base + stage * kStageBytes; }
  CKTUNE_INLINE u32 column_tile() const { return row_tile() + RowTile::kBytes; }

  // For one thread. Were each lane to take a barrier, ptxas would loop over the lanes with a fence
  // each time, which takes 0.5 us.
  CKTUNE_INLINE void initialise_barriers(int producer_arrivals) const {
    CKTUNE_UNROLL
    for (int i = 0; i < kStages; ++i) {
      barrier(i).initialise(producer_arrivals);
      barrier(kStages + i).initialise(Config::kTileWarps * Config::kMulticastBlocks);
    }
  }

  CKTUNE_INLINE void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  // By at most one lap, which takes no division.
  template <int kSteps>
  CKTUNE_INLINE void advance() {
    static_assert(kSteps <= kStages);
    const bool wraps = kSteps == kStages || stage >= kStages - kSteps;
    stage += wraps ? kSteps - kStages : kSteps;
    phase ^= wraps;
  }

  CKTUNE_INLINE void skip(u32 steps) {
    phase ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

// Tells every producer that writes into this block that a warp has finished with a stage. Of the
// scheduler it needs only rank_of(), and that only with multicast.
template <class Config, class Scheduler>
CKTUNE_INLINE void release_stage(Barrier empty, const Scheduler& scheduler) {
  if constexpr (Config::kMulticastBlocks > 1) {
    if (lane() < Config::kMulticastBlocks) empty.arrive_in_block(scheduler.rank_of(0, 0) + lane());
  } else {
    if (lane() == 0) empty.arrive();
  }
}

}  // namespace hopper
