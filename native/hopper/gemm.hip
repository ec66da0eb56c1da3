// The Hopper GEMM. One producer thread keeps a ring of shared-memory stages full with TMA, and
// consumer warpgroups multiply from it with wgmma.
//
// The kernel works in wgmma's terms: a tile has kRows in bands of 64, and each consumer kColumns
// in any multiple of 8. With kSwapped the rows are the problem's N, so that a small M wastes
// little. A convolution differs only in its loads. cktune/kernels/hopper/ defines the constants and
// wgmma() ahead of this file.
#include "common/reflection.h"
#include "common/reorder.h"
#include "hopper/main_loop.h"
#include "hopper/packing.h"
#include "hopper/partial_sums.h"

namespace hopper {

using ClusterSum = Either<kStagedStore, SumByWarp, SumByGroup>::Type;

// Shared memory: the ring, the epilogue's own space, then the barriers. Large partial sums reuse
// the ring instead, at the price of one more cluster barrier.
constexpr bool kPartialsInRing = kSplitInCluster && (kStagedStore || kEpilogueBytes == 0);
static_assert(!kStagedStore || kEpilogueBytes == 4 * kConsumers * StagedStore::kWarpBytes);
static_assert(!kSplitInCluster ||
              ClusterSum::kBytes <= (kPartialsInRing ? kRingBytes : kEpilogueBytes));
static_assert(kRingBytes + kEpilogueBytes + 8 * (2 * kStages + 1 + 4 * kConsumers) <= kSharedBytes);

// 384 threads enter with 168 registers each. ptxas does not check the sum, and a claim beyond it
// would wait for ever.
constexpr bool kTradeRegisters = kThreads == 384;
constexpr bool kCrowded = 4 * (kGroups + kSpareBands * kBandGroups) > 176;
constexpr int kProducerRegisters = kCrowded ? 24 : 40;
constexpr int kConsumerRegisters = kCrowded ? 240 : 232;
static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 3 * 168);

// B, in a model the weights, starts for L2 while the barriers are set up and the previous kernel
// drains. L2 is coherent, so this is safe even if that kernel is still writing B.
CKTUNE_INLINE void prefetch_b(const TensorMap& row_map, const TensorMap& column_map,
                              const Schedule& work) {
  const Piece piece = work.first();
  const Tile tile = work.tile(piece.unit);
  CKTUNE_NO_UNROLL
  for (int step = 0; step < smaller<int>(kPrefetchSteps, piece.steps); ++step) {
    const int k = (piece.first_step + step) * kDepth;
    if constexpr (kSwapped) {
      const RowTile rows{row_map, int(work.cluster_column)};
      rows.prefetch(tile.row, k, tile.batch & work.extent.row_batches);
    } else {
      const ColumnTile columns{column_map, int(work.cluster_row)};
      columns.prefetch(tile.column, k, tile.batch & work.extent.column_batches);
    }
  }
}

CKTUNE_INLINE void produce(const TensorMap& row_map, const TensorMap& column_map,
                           const Schedule& work, Ring ring) {
  RowTile rows{row_map, int(work.cluster_column)};
  ColumnTile columns{column_map, int(work.cluster_row)};
  for (u32 i = 0; i < kClusterColumns; ++i) rows.sharers |= 1 << work.rank_of(work.cluster_row, i);
  for (u32 i = 0; i < kClusterRows; ++i)
    columns.sharers |= 1 << work.rank_of(i, work.cluster_column);

  const Extent& extent = work.extent;
  Piece piece = work.first();
  Tile tile = work.tile(piece.unit);
  if constexpr (kDependentLaunch) wait_for_previous_kernel();
  for (; piece.steps; piece = work.after(piece), tile = work.tile(piece.unit)) {
    const int end = (piece.first_step + piece.steps) * kDepth;
    const Window window = extent.window(tile.batch);
    CKTUNE_NO_UNROLL
    for (int k = piece.first_step * kDepth; k < end; k += kDepth, ring.advance()) {
      ring.empty().wait(ring.phase ^ 1);  // Passes at once on the first lap.
      const Barrier full = ring.full();
      full.arrive_and_expect(extent.step_bytes);
      rows.load(ring.row_tile(), tile.row, k, tile.batch & extent.row_batches, window, full);
      columns.load(ring.column_tile(), tile.column, k, tile.batch & extent.column_batches, window,
                   full);
    }
  }
  if constexpr (kDependentLaunch && !kReleaseEarly) release_next_kernel();
  if constexpr (kMulticastBlocks > 1) {
    // Other blocks still signal this one's barriers, so it must not exit before they have.
    CKTUNE_NO_UNROLL
    for (int i = 0; i < kStages; ++i, ring.advance()) ring.empty().wait(ring.phase ^ 1);
  }
}

CKTUNE_INLINE void consume(int warp, const Output& c, const TensorMap& output_map, u8* workspace,
                           const ClusterExchange& exchange, const Schedule& work, Ring ring) {
  const int consumer = warp / 4, tile_warp = warp % kTileWarps;
  const Part part(consumer);
  StagedStore staged{c, work.extent, output_map,
                     ring.epilogue_space() + warp * StagedStore::kWarpBytes, ring.old_landed(warp)};
  Piece piece = work.first();
  const auto pass_over = [&] { ring.skip(piece.steps), piece = work.after(piece); };
  if (kPingPong && consumer == 1) pass_over();
  if constexpr (kDependentLaunch) wait_for_previous_kernel();
  const Sum factor = c.factor();  // Any scales arrive while the first stage does.
  if (kInterwave && consumer == 1) Turns{consumer}.pass();

  for (bool second = consumer == 1; piece.steps; second = true) {
    const Tile tile = work.tile(piece.unit);
    const WarpOrigin origin{tile.batch, tile.row + 64 * part.band + warp % 4 * 16,
                            tile.column + part.column};
    const Scaling scaling{c, work.extent, origin, factor};
    const Piece next = work.after(piece);
    const auto hand_over = [&] {
      if (kPingPong && next.steps) Turns{consumer}.pass();
    };
    scaling.prefetch();
    Fusing::prefetch(c, work.extent, origin);
    if (kPingPong && second) Turns{consumer}.take();
    Accumulators sums;
    if constexpr (kFloat8) {
      multiply_promoting(sums, work, ring, consumer, piece.steps);
      hand_over();
    } else {
      multiply(sums, work, ring, part, piece.steps, hand_over);
    }

    if constexpr (kPartialsInRing) cluster_sync();
    if constexpr (kSplitInMemory) {
      ParkedSums(workspace, blockIdx.x, tile_warp).write(sums);
    } else if constexpr (kSplitInCluster && !kStagedStore) {
      SumByGroup{exchange}.store(sums, scaling);
    } else if (kSplitInCluster
                   ? SumByWarp{exchange}.gather(sums, warp)
                   : !kStreamK || join_stream(sums, work.stream(), piece, workspace, tile_warp)) {
      if (needs_recomputing(sums, work.extent, origin)) {
        store_recomputing(sums, c, work.extent, origin);
      } else {
        scaling.apply(sums);
        kStagedStore ? staged.store(sums, origin) : DirectStore(c, work.extent, origin).store(sums);
      }
    }
    if constexpr (!kPersistent) break;
    piece = next;
    if (kPingPong && piece.steps) pass_over();
  }
  if (kInterwave && consumer == 0) Turns{consumer}.take();
  if constexpr (kStagedStore) staged.drain();
}

CKTUNE_KERNEL_OF(kThreads)
gemm(const __grid_constant__ TensorMap row_map, const __grid_constant__ TensorMap column_map,
     const __grid_constant__ TensorMap output_map, u8* workspace, const __grid_constant__ Output c,
     const __grid_constant__ Extent extent) {
  // The swizzle acts on absolute addresses, and repeats every 1024 bytes.
  extern __shared__ __align__(1024) u8 shared[];
  const Ring ring{u32(__cvta_generic_to_shared(shared))};
  const Schedule work(extent, blockIdx.x);
  const ClusterSum cluster_sum{{kPartialsInRing ? ring.base : ring.epilogue_space(),
                                ring.partials_landed(), int(work.slice),
                                int(blockIdx.x % kMulticastBlocks)}};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // The shuffle marks it as uniform.
  constexpr int kProducerWarp = 4 * kConsumers;

  if constexpr (kDependentLaunch && kReleaseEarly) release_next_kernel();
  if (warp == kProducerWarp && elect_one()) {
    prefetch_map(row_map);
    prefetch_map(column_map);
    if constexpr (kStagedStore) prefetch_map(output_map);
    if constexpr (kPrefetchSteps > 0) prefetch_b(row_map, column_map, work);
  }
  if (warp == 0) {
    static_assert(kStages <= 32);
    if (threadIdx.x < kStages) {
      ring.barrier(threadIdx.x).initialise(1);
      ring.barrier(kStages + threadIdx.x).initialise(kTileWarps * kMulticastBlocks);
    }
    if (kStagedStore && threadIdx.x < 4 * kConsumers) ring.old_landed(threadIdx.x).initialise(1);
    if (kSplitInCluster && threadIdx.x == 0) {
      cluster_sum.landed.initialise(1);
      cluster_sum.landed.arrive_and_expect(cluster_sum.incoming_bytes());
    }
    Barrier::publish_initialisation();
  }
  __syncthreads();
  if constexpr (kClusterBlocks > 1) cluster_sync();

  if (warp >= kProducerWarp) {
    if constexpr (kTradeRegisters) release_registers<kProducerRegisters>();
    if (warp == kProducerWarp && elect_one()) produce(row_map, column_map, work, ring);
    if constexpr (kPartialsInRing) __syncwarp(), cluster_sync();
  } else {
    if constexpr (kTradeRegisters) claim_registers<kConsumerRegisters>();
    consume(warp, c, output_map, workspace, cluster_sum, work, ring);
  }
}
CKTUNE_EXPORT(gemm)

constexpr reflect::Shape oriented(int rows, int columns, int depth) {
  return {kSwapped ? columns : rows, kSwapped ? rows : columns, depth};
}

CKTUNE_DATA reflect::Instance cktune_instance =
    reflect::Instance("hopper")
        .with("dtype", reflect::type_name<Either<kSwapped, ColumnElement, RowElement>::Type>())
        .with_layout(kARowMajor, kBRowMajor)
        .with("pipeline", kPingPong ? "pingpong" : "tma")
        .with("b_dtype", reflect::type_name<Either<kSwapped, RowElement, ColumnElement>::Type>())
        .with("out_dtype", reflect::type_name<Result>())
        .with("tile", oriented(kRows, kTileColumns, kDepth))
        .with("swap", kSwapped)
        .with("wave", oriented(kTileConsumers / kAbreast, kAbreast, 1))
        .with("warp", oriented(64, kColumns, 32 / sizeof(RowElement)))
        .with("scheduler", kInterwave ? "interwave" : "auto")
        .with("split_k", kSplitK)
        .with("epilogue", kStagedStore ? "cshuffle" : "default")
        .with("persistent", kPersistent)
        .with("stream_k", kStreamK)
        .with("cluster", oriented(kClusterRows, kClusterColumns, 1))
        .with("placed", kPlaced)
        .with("stages", kAllStages ? 0 : kStages)
        .with("dependent_launch", !kDependentLaunch ? "off"
                                  : kReleaseEarly   ? "early"
                                                    : "late")
        .with("prefetch", kPrefetchSteps);

}  // namespace hopper
