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
  release_stage<Config>(ring.empty(), scheduler);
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

// Issues the wgmmas of 64 rows of one slab, which overwrite the buffer. What `after_first` does
// neither delays the first of them, nor has to finish before the last.
template <class Config, class AfterFirst>
CKTUNE_INLINE void start_chunk(MmaAccumulators<Config>& buffer, const Stage<Config>& stage,
                               int chunk, int consumer, AfterFirst after_first) {
  if constexpr (Config::kInterwave) OrderedBarrier{consumer}.wait();
  fence_operand(buffer);
  wgmma_fence();
  CKTUNE_UNROLL
  for (int i = 0; i < 4; ++i) {
    stage.multiply(buffer, chunk % Config::kMmasM, chunk / Config::kMmasM * 4 + i, i > 0);
    if (i == 0) after_first();
  }
  wgmma_commit();
  if constexpr (Config::kInterwave) OrderedBarrier{consumer}.signal();
}

// The fp8 instruction keeps only about 14 bits of its sums. So each chunk, which is 64 rows of one
// slab, goes to a promotion buffer and is then added to the accumulators in fp32. With one buffer,
// only the other warpgroup keeps the tensor cores busy meanwhile. With two, so does the stage's
// next chunk. ptxas would serialise a chunk that stayed in flight from one stage to the next.
// kInterwave makes the two warpgroups alternate, so that they cannot both be adding at once.
template <class Config, class Scheduler>
CKTUNE_INLINE void multiply_promoting(Accumulators<Config>& sums, const Scheduler& scheduler,
                                      StageRing<Config>& ring, int consumer, int steps) {
  using Sum = typename Config::Sum;
  constexpr int kMmasM = Config::kMmasM;
  constexpr int kChunks = Stage<Config>::kSlabs * kMmasM;
  constexpr int kLag = Config::kPromotionBuffers == 2 ? 1 : 0;
  for_each_group(sums, [](Sum* four, int, int) { four[0] = four[1] = four[2] = four[3] = 0; });
  MmaAccumulators<Config> buffers[kLag + 1];
  CKTUNE_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    const Stage<Config> stage(ring, WarpgroupOffset<Config>{consumer});
    CKTUNE_UNROLL
    for (int chunk = 0; chunk < kChunks + kLag; ++chunk) {
      if (chunk < kChunks) {
        start_chunk<Config>(buffers[chunk % (kLag + 1)], stage, chunk, consumer, [] {});
      }
      if (const int finished = chunk - kLag; finished >= 0) {
        if (chunk < kChunks) {
          wgmma_wait<kLag>();
        } else {
          wgmma_wait<0>();
        }
        MmaAccumulators<Config>& buffer = buffers[finished % (kLag + 1)];
        fence_operand(buffer);
        if (finished + 1 == kChunks) release_stage<Config>(ring.empty(), scheduler);
        CKTUNE_UNROLL
        for (int i = 0; i < 4 * Config::kGroupsPerMma; ++i) sums[finished % kMmasM][i] += buffer[i];
        // Without this fence the compiler would put all the additions last.
        if constexpr (kLag) fence_operand(sums[finished % kMmasM]);
      }
    }
    ring.advance();
  }
}

}  // namespace hopper
