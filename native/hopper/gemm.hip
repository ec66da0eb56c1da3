// The Hopper GEMM. One producer thread keeps a ring of shared-memory stages full with TMA, and
// consumer warpgroups multiply from it with wgmma.
//
// The kernel works in wgmma's terms: a tile is kRows x kColumns, rows in bands of 64 and columns
// in any multiple of 8. With kSwapped the rows are the problem's N, so that a small M wastes
// little. cktune/kernels/hopper/ defines the constants and wgmma() ahead of this file.
#include "common/reflection.h"
#include "hopper/epilogue.h"
#include "hopper/operand_tile.h"

namespace hopper {

using RowTile = OperandTile<kRows, kDepth, kRowsKMajor, kClusterColumns>;
using ColumnTile = OperandTile<kColumns, kDepth, kColumnsKMajor, kClusterRows>;

// Cooperative consumers divide a tile's rows. Ping-pong ones take whole tiles in turn, so that
// one's epilogue overlaps the other's multiplications.
constexpr int kTileConsumers = kPingPong ? 1 : kConsumers;
constexpr int kMulticastBlocks = kClusterRows * kClusterColumns;
constexpr int kClusterBlocks = kMulticastBlocks * kSplitK;
static_assert(kRows == 64 * kBands * kTileConsumers);
static_assert(kSplitK == 1 || !(kPersistent || kStagedStore));
static_assert(kPersistent || !kPingPong);

// Shared memory: the ring, the epilogue's own space, then the barriers. Large partial sums reuse
// the ring instead, at the price of one more cluster barrier.
constexpr int kStageBytes = RowTile::kBytes + ColumnTile::kBytes;
constexpr int kRingBytes = kStages * kStageBytes;
constexpr bool kPartialsInRing = kSplitK > 1 && kEpilogueBytes == 0;
static_assert(!kStagedStore || kEpilogueBytes == 4 * kConsumers * StagedStore::kWarpBytes);
static_assert(kSplitK == 1 ||
              ClusterSum::kBytes <= (kPartialsInRing ? kRingBytes : kEpilogueBytes));
static_assert(kRingBytes + kEpilogueBytes + 8 * (2 * kStages + 1 + 4 * kConsumers) <= kSharedBytes);

// 384 threads enter with 168 registers each. ptxas does not check the sum, and a claim beyond it
// would wait for ever.
constexpr bool kTradeRegisters = kThreads == 384;
constexpr int kProducerRegisters = 4 * kGroups > 176 ? 24 : 40;
constexpr int kConsumerRegisters = 4 * kGroups > 176 ? 240 : 232;
static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 3 * 168);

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

struct Tile {
  int batch, row, column;
};

// This block's work. The unit is a cluster's worth of tiles, and TMA clips any that hang outside C.
struct Schedule {
  u32 unit_rows, unit_columns, units;
  u32 cluster_row, cluster_column, slice;
  int first_step, steps;
  int last_row, last_column;  // Where the plan lets the last tiles start.

  CKTUNE_INLINE Schedule(int rows, int columns, int depth, int batches, int last_row,
                         int last_column)
      : last_row(last_row), last_column(last_column) {
    unit_rows = ceil_div<u32>(rows, kRows * kClusterRows);
    unit_columns = ceil_div<u32>(columns, kColumns * kClusterColumns);
    units = unit_rows * unit_columns * batches;
    const u32 rank = kClusterBlocks > 1 ? cluster_rank() : 0;
    cluster_row = rank % kClusterRows;
    cluster_column = rank / kClusterRows % kClusterColumns;
    slice = kSplitK > 1 ? rank / kMulticastBlocks : 0;
    const u32 all_steps = ceil_div<u32>(depth, kDepth);
    first_step = all_steps * slice / kSplitK;
    steps = all_steps * (slice + 1) / kSplitK - first_step;
  }

  CKTUNE_INLINE static u32 first_unit() { return blockIdx.x / kClusterBlocks; }
  CKTUNE_INLINE static u32 unit_stride() { return gridDim.x / kClusterBlocks; }

  CKTUNE_INLINE u32 rank_of(u32 row, u32 column) const {
    return slice * kMulticastBlocks + column * kClusterRows + row;
  }

  // Units run down strips of kStripUnits rows, so that the tiles in flight form a near-square
  // that shares its operands in L2. Odd strips run backwards, to start on what is still there.
  CKTUNE_INLINE Tile tile(u32 unit) const {
    const u32 batch = unit / (unit_rows * unit_columns);
    const u32 in_batch = unit % (unit_rows * unit_columns);
    const u32 strip = in_batch / (kStripUnits * unit_columns);
    const u32 in_strip = in_batch % (kStripUnits * unit_columns);
    const u32 height = smaller<u32>(kStripUnits, unit_rows - strip * kStripUnits);
    const u32 row = strip * kStripUnits + in_strip % height;
    const u32 column = strip % 2 ? unit_columns - 1 - in_strip / height : in_strip / height;
    return {int(batch), smaller(int(row * kClusterRows + cluster_row) * kRows, last_row),
            smaller(int(column * kClusterColumns + cluster_column) * kColumns, last_column)};
  }
};

CKTUNE_INLINE void produce(const TensorMap& row_map, const TensorMap& column_map, u32 step_bytes,
                           const Schedule& work, Ring ring) {
  RowTile rows{row_map, int(work.cluster_column), 0};
  ColumnTile columns{column_map, int(work.cluster_row), 0};
  for (u32 i = 0; i < kClusterColumns; ++i) rows.sharers |= 1 << work.rank_of(work.cluster_row, i);
  for (u32 i = 0; i < kClusterRows; ++i)
    columns.sharers |= 1 << work.rank_of(i, work.cluster_column);

  Tile tile = work.tile(work.first_unit());
  if constexpr (kDependentLaunch) {
    // B, in a model the weights, can start for L2 while the previous kernel drains. L2 is
    // coherent, so this is safe even if that kernel is still writing B.
    CKTUNE_NO_UNROLL
    for (int step = 0; step < smaller(kPrefetchSteps, work.steps); ++step) {
      const int k = (work.first_step + step) * kDepth;
      kSwapped ? rows.prefetch(tile.row, k, tile.batch)
               : columns.prefetch(tile.column, k, tile.batch);
    }
    wait_for_previous_kernel();
  }
  for (u32 unit = work.first_unit(); unit < work.units;) {
    CKTUNE_NO_UNROLL
    for (int step = 0; step < work.steps; ++step, ring.advance()) {
      const int k = (work.first_step + step) * kDepth;
      ring.empty().wait(ring.phase ^ 1);  // Passes at once on the first lap.
      ring.full().arrive_and_expect(step_bytes);
      rows.load(ring.row_tile(), tile.row, k, tile.batch, ring.full());
      columns.load(ring.column_tile(), tile.column, k, tile.batch, ring.full());
    }
    unit += work.unit_stride();
    tile = work.tile(unit);
  }
  if constexpr (kDependentLaunch && !kReleaseEarly) release_next_kernel();
  if constexpr (kMulticastBlocks > 1) {
    // Other blocks still signal this one's barriers, so it must not exit before they have.
    CKTUNE_NO_UNROLL
    for (int i = 0; i < kStages; ++i, ring.advance()) ring.empty().wait(ring.phase ^ 1);
  }
}

// Tells every producer that writes into this block that a warp has finished with a stage.
CKTUNE_INLINE void release(Barrier empty, const Schedule& work) {
  const u32 lane = threadIdx.x % 32;
  if constexpr (kMulticastBlocks > 1) {
    if (lane < kMulticastBlocks) empty.arrive_in_block(work.rank_of(0, 0) + lane);
  } else {
    if (lane == 0) empty.arrive();
  }
}

CKTUNE_INLINE void pin(Accumulators& sums) {
  for_each_group(sums, [](float* four, int, int) {
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) pin(four[i]);
  });
}

CKTUNE_INLINE void multiply_stage(Accumulators& sums, const Ring& ring, int first_band,
                                  bool accumulate) {
  const u64 rows = RowTile::descriptor(ring.row_tile()) + RowTile::advance(first_band, 0);
  const u64 columns = ColumnTile::descriptor(ring.column_tile());
  ring.full().wait(ring.phase);
  wgmma_fence();
  CKTUNE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    CKTUNE_UNROLL
    for (int band = 0; band < kBands; ++band) {
      wgmma(sums[band], rows + RowTile::advance(band, step), columns + ColumnTile::advance(0, step),
            accumulate || step > 0);
    }
  }
  wgmma_commit();
}

CKTUNE_INLINE void consume(int warp, const Output& c, const TensorMap& output_map,
                           const ClusterSum& cluster_sum, const Schedule& work, Ring ring) {
  const int consumer = warp / 4;
  const int first_band = kPingPong ? 0 : consumer * kBands;
  const u32 stride = work.unit_stride();
  StagedStore staged{output_map, ring.epilogue_space() + warp * StagedStore::kWarpBytes,
                     ring.old_landed(warp)};
  u32 unit = work.first_unit();
  if (kPingPong && consumer == 1) unit += stride, ring.skip(work.steps);
  if constexpr (kDependentLaunch) wait_for_previous_kernel();

  for (; unit < work.units; unit += kPingPong ? 2 * stride : stride) {
    const Tile tile = work.tile(unit);
    if (kPingPong && unit != work.first_unit()) named_barrier_sync(1 + consumer, 256);

    // One stage's wgmmas stay in flight while the next stage's are issued.
    Accumulators sums;
    pin(sums);
    multiply_stage(sums, ring, first_band, false);
    CKTUNE_NO_UNROLL
    for (int step = 1; step < work.steps; ++step) {
      const Barrier previous = ring.empty();
      ring.advance();
      multiply_stage(sums, ring, first_band, true);
      wgmma_wait<1>();
      release(previous, work);
    }
    if (kPingPong && unit + stride < work.units) named_barrier_arrive(2 - consumer, 256);
    wgmma_wait<0>();
    pin(sums);
    release(ring.empty(), work);
    ring.skip(kPingPong ? 1 + work.steps : 1);

    const WarpOrigin origin{tile.batch, tile.row + 64 * first_band + warp % 4 * 16, tile.column};
    if constexpr (kSplitK > 1) {
      if constexpr (kPartialsInRing) cluster_sync();
      cluster_sum.store(sums, c, origin);
    } else {
      if (c.alpha != 1) scale(sums, c.alpha);
      kStagedStore ? staged.store(sums, c, origin) : store_direct(sums, c, origin);
    }
    if constexpr (!kPersistent) break;
  }
  if constexpr (kStagedStore) staged.drain();
}

CKTUNE_KERNEL_OF(kThreads)
gemm(const __grid_constant__ TensorMap row_map, const __grid_constant__ TensorMap column_map,
     const __grid_constant__ TensorMap output_map, Element* output, i64 ld, i64 batch_stride,
     int rows, int columns, int depth, int batches, int last_row, int last_column, u32 step_bytes,
     float alpha, float beta) {
  // The swizzle acts on absolute addresses, and repeats every 1024 bytes.
  extern __shared__ __align__(1024) u8 shared[];
  const Ring ring{u32(__cvta_generic_to_shared(shared))};
  const Schedule work(rows, columns, depth, batches, last_row, last_column);
  const ClusterSum cluster_sum{
      kPartialsInRing ? ring.base : ring.epilogue_space(), ring.partials_landed(), int(work.slice),
      int(work.cluster_column * kClusterRows + work.cluster_row), kMulticastBlocks};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // The shuffle marks it as uniform.
  constexpr int kProducerWarp = 4 * kConsumers;

  if constexpr (kDependentLaunch && kReleaseEarly) release_next_kernel();
  if (warp == kProducerWarp && elect_one()) {
    prefetch_map(row_map);
    prefetch_map(column_map);
    if constexpr (kStagedStore) prefetch_map(output_map);
  }
  if (warp == 0) {
    static_assert(kStages <= 32);
    if (threadIdx.x < kStages) {
      ring.barrier(threadIdx.x).initialise(1);
      ring.barrier(kStages + threadIdx.x).initialise(4 * kTileConsumers * kMulticastBlocks);
    }
    if (kStagedStore && threadIdx.x < 4 * kConsumers) ring.old_landed(threadIdx.x).initialise(1);
    if (kSplitK > 1 && threadIdx.x == 0) {
      cluster_sum.landed.initialise(1);
      cluster_sum.landed.arrive_and_expect(cluster_sum.incoming_bytes());
    }
    Barrier::publish_initialisation();
  }
  __syncthreads();
  if constexpr (kClusterBlocks > 1) cluster_sync();

  if (warp >= kProducerWarp) {
    if constexpr (kTradeRegisters) release_registers<kProducerRegisters>();
    if (warp == kProducerWarp && elect_one()) produce(row_map, column_map, step_bytes, work, ring);
    if constexpr (kPartialsInRing) __syncwarp(), cluster_sync();
  } else {
    if constexpr (kTradeRegisters) claim_registers<kConsumerRegisters>();
    const Output c{output, ld, batch_stride, rows, columns, alpha, beta};
    consume(warp, c, output_map, cluster_sum, work, ring);
  }
}

constexpr reflect::Shape oriented(int rows, int columns, int depth) {
  return {kSwapped ? columns : rows, kSwapped ? rows : columns, depth};
}

CKTUNE_DATA reflect::Instance cktune_instance =
    reflect::Instance("hopper")
        .with("dtype", reflect::type_name<Element>())
        .with_layout(kSwapped ? kColumnsKMajor : kRowsKMajor,
                     !(kSwapped ? kRowsKMajor : kColumnsKMajor))
        .with("pipeline", kPingPong ? "pingpong" : "tma")
        .with("tile", oriented(kRows, kColumns, kDepth))
        .with("swap", kSwapped)
        .with("wave", oriented(kTileConsumers, 1, 1))
        .with("warp", oriented(64, kColumns, 16))
        .with("split_k", kSplitK)
        .with("epilogue", kStagedStore ? "cshuffle" : "default")
        .with("persistent", kPersistent)
        .with("cluster", oriented(kClusterRows, kClusterColumns, 1))
        .with("stages", kAllStages ? 0 : kStages)
        .with("dependent_launch", !kDependentLaunch ? "off"
                                  : kReleaseEarly   ? "early"
                                                    : "late")
        .with("prefetch", kPrefetchSteps);

}  // namespace hopper
