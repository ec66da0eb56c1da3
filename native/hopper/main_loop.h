// The ring of stages in shared memory, and how consumers multiply from it.
#pragma once
#include "hopper/accumulators.h"
#include "hopper/operand_tile.h"
#include "hopper/schedule.h"

namespace hopper {

using RowTile = OperandTile<kRows, kDepth, kRowsKMajor, kClusterColumns, !kSwapped>;
using ColumnTile = OperandTile<kTileColumns, kDepth, kColumnsKMajor, kClusterRows, kSwapped>;
constexpr int kSlabs = kDepth / RowTile::kLineElements;
constexpr int kStageBytes = RowTile::kBytes + ColumnTile::kBytes;
constexpr int kRingBytes = kStages * kStageBytes;

// A position in the ring. It carries on from one tile to the next.
struct Ring {
  u32 base;
  u32 stage = 0, phase = 0;

  CKTUNE_INLINE u32 epilogue_space() const { return base + kRingBytes; }
  CKTUNE_INLINE Barrier barrier(u32 i) const { return {epilogue_space() + kEpilogueBytes + 8 * i}; }
  CKTUNE_INLINE Barrier full() const { return barrier(stage); }
  CKTUNE_INLINE Barrier empty() const { return barrier(kStages + stage); }
  CKTUNE_INLINE Barrier partials_landed() const { return barrier(2 * kStages); }
  CKTUNE_INLINE Barrier old_landed(u32 warp) const { return barrier(2 * kStages + 1 + warp); }
  CKTUNE_INLINE u32 row_tile() const { return base + stage * kStageBytes; }
  CKTUNE_INLINE u32 column_tile() const { return row_tile() + RowTile::kBytes; }

  CKTUNE_INLINE void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }

  CKTUNE_INLINE void skip(u32 steps) {
    phase ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

// Tells every producer that writes into this block that a warp has finished with a stage.
CKTUNE_INLINE void release(Barrier empty, const Schedule& work) {
  if constexpr (kMulticastBlocks > 1) {
    if (lane() < kMulticastBlocks) empty.arrive_in_block(work.rank_of(0, 0) + lane());
  } else {
    if (lane() == 0) empty.arrive();
  }
}

// The descriptors of the ring's present stage, once it has landed.
struct Stage {
  u64 rows, columns;

  CKTUNE_INLINE Stage(const Ring& ring, Part part)
      : rows(RowTile::descriptor(ring.row_tile()) + RowTile::advance(part.band, 0)),
        columns(ColumnTile::descriptor(ring.column_tile()) +
                part.column * ColumnTile::kLineBytes / 16) {
    ring.full().wait(ring.phase);
  }

  CKTUNE_INLINE void multiply(Band& sums, int band, int step, bool accumulate) const {
    wgmma(sums, rows + RowTile::advance(band, step), columns + ColumnTile::advance(0, step),
          accumulate);
  }

  CKTUNE_INLINE void multiply(Accumulators& sums, bool accumulate) const {
    wgmma_fence();
    CKTUNE_UNROLL
    for (int step = 0; step < 4 * kSlabs; ++step) {
      CKTUNE_UNROLL
      for (int band = 0; band < kBands; ++band)
        multiply(sums[band], band, step, accumulate || step);
    }
    wgmma_commit();
  }
};

// One stage's wgmmas stay in flight while the next stage's are issued. `issued` is called when the
// last are.
template <class Issued>
CKTUNE_INLINE void multiply(Accumulators& sums, const Schedule& work, Ring& ring, Part part,
                            int steps, Issued issued) {
  pin(sums);
  Stage(ring, part).multiply(sums, false);
  CKTUNE_NO_UNROLL
  for (int step = 1; step < steps; ++step) {
    const Barrier previous = ring.empty();
    ring.advance();
    Stage(ring, part).multiply(sums, true);
    wgmma_wait<1>();
    release(previous, work);
  }
  issued();
  wgmma_wait<0>();
  pin(sums);
  release(ring.empty(), work);
  ring.advance();
}

// Two consumers that take the tensor cores in turn.
struct Turns {
  int consumer;

  CKTUNE_INLINE void take() const { named_barrier_sync(1 + consumer, 256); }
  CKTUNE_INLINE void pass() const { named_barrier_arrive(2 - consumer, 256); }
};

// The fp8 instruction keeps only about 14 bits of its sums, so each turn, which is one band of one
// slab, goes to a spare band and is then added to the accumulators in fp32. With one spare, only
// the other warpgroup keeps the tensor cores busy meanwhile. With two, so does the stage's next
// turn. ptxas would serialise a turn that stayed in flight from one stage to the next. kInterwave
// makes the two warpgroups alternate, so that they cannot both be adding at once.
CKTUNE_INLINE void multiply_promoting(Accumulators& sums, const Schedule& work, Ring& ring,
                                      int consumer, int steps) {
  constexpr int kTurns = kSlabs * kBands, kLag = kSpareBands == 2;
  for_each_group(sums, [](Sum* four, int, int) { four[0] = four[1] = four[2] = four[3] = 0; });
  Band spares[kLag + 1];
  CKTUNE_NO_UNROLL
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const Stage stage(ring, Part(consumer));
    CKTUNE_UNROLL
    for (int turn = 0; turn < kTurns + kLag; ++turn) {
      if (turn < kTurns) {
        Band& spare = spares[turn % (kLag + 1)];
        if constexpr (kInterwave) Turns{consumer}.take();
        pin(spare);
        wgmma_fence();
        CKTUNE_UNROLL
        for (int i = 0; i < 4; ++i)
          stage.multiply(spare, turn % kBands, turn / kBands * 4 + i, i > 0);
        wgmma_commit();
        if constexpr (kInterwave) Turns{consumer}.pass();
      }
      if (const int finished = turn - kLag; finished >= 0) {
        turn < kTurns ? wgmma_wait<kLag>() : wgmma_wait<0>();
        Band& spare = spares[finished % (kLag + 1)];
        pin(spare);
        if (finished + 1 == kTurns) release(ring.empty(), work);
        CKTUNE_UNROLL
        for (int i = 0; i < 4 * kBandGroups; ++i) sums[finished % kBands][i] += spare[i];
        if constexpr (kLag)
          pin(sums[finished % kBands]);  // Or the additions would all be put last.
      }
    }
  }
}

}  // namespace hopper
