// How consumers multiply when the rows are quantised weights, which go through registers.
#pragma once
#include "hopper/stage_ring.h"

namespace hopper {

// A stage's wgmmas go in batches of four. wgmma reads its registers asynchronously, so there are
// two sets: one batch is dequantised while the one before it is in flight. `issued` is called when
// the last has been. Without kOverlapSteps, a step's last batch finishes before the next step
// starts, which lets ptxas share the batches' registers among a kernel's several loops.
template <class Config, bool kOverlapSteps = true, class Scheduler, class Issued>
CKTUNE_INLINE void multiply_dequantising(Accumulators<Config>& sums, const Scheduler& scheduler,
                                         StageRing<Config>& ring, WarpgroupOffset<Config> offset,
                                         int steps, Issued issued) {
  using Block = WeightBlock<Config>;
  using ColumnTile = typename StageRing<Config>::ColumnTile;
  constexpr int kMmasM = Config::kMmasM;
  constexpr int kBatchSteps = 4 / kMmasM;
  static_assert(kMmasM <= 2);

  Fragment fragments[2][kBatchSteps][kMmasM];
  Barrier previous = ring.empty();
  for_each_group(sums, [](float* four, int, int) { four[0] = four[1] = four[2] = four[3] = 0; });
  fence_operand(sums);
  CKTUNE_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    const u64 columns =
        ColumnTile::descriptor(ring.column_tile()) + offset.column * ColumnTile::kLineBytes / 16;
    ring.full().wait(ring.phase);
    Block blocks[kMmasM];
    CKTUNE_UNROLL
    for (int mma = 0; mma < kMmasM; ++mma)
      blocks[mma].load(ring.row_tile() + (offset.mma + mma) * Block::kBytes, threadIdx.x % 128);

    CKTUNE_UNROLL
    for (int first = 0; first < Block::kSteps; first += kBatchSteps) {
      auto& batch = fragments[first / kBatchSteps % 2];
      CKTUNE_UNROLL
      for (int i = 0; i < 4; ++i)
        blocks[i % kMmasM].dequantise(batch[i / kMmasM][i % kMmasM], first + i / kMmasM);
      fence_operand(batch);
      wgmma_fence();
      CKTUNE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int depth = first + i / kMmasM;
        Config::wgmma(sums[i % kMmasM], batch[i / kMmasM][i % kMmasM],
                      columns + ColumnTile::advance(0, depth), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0 && step > 0) release_stage<Config>(previous, scheduler);
    }
    if constexpr (!kOverlapSteps) wgmma_wait<0>();
    previous = ring.empty();
    ring.advance();
  }
  issued();
  wgmma_wait<0>();
  fence_operand(sums);
  release_stage<Config>(previous, scheduler);
}

}  // namespace hopper
