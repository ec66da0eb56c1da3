// The Hopper GEMM. One producer thread keeps a ring of shared-memory stages full with TMA, and
// consumer warpgroups multiply from it with wgmma.
//
// It puts together the building blocks of this folder. A convolution differs only in its loads.
#include "common/reflection.h"
#include "common/relayout.h"
#include "hopper/block_scaled_loop.h"
#include "hopper/dequantising_loop.h"
#include "hopper/gemm_config.h"
#include "hopper/halo.h"
#include "hopper/packing.h"
#include "hopper/partial_sums.h"
#include "hopper/repack_weights.h"
#include "hopper/scheduler.h"
#include "hopper/transposing_loop.h"

namespace hopper {

using RowTile = StageRing<Config>::RowTile;
using ColumnTile = StageRing<Config>::ColumnTile;
using ClusterSum = Either<Config::kStagedStore, SumByWarp<Config>, SumByGroup<Config>>::Type;

// Shared memory: the ring, the epilogue's own space, any scales, then the barriers. Large partial
// sums reuse the ring instead, at the price of one more cluster barrier.
constexpr bool kPartialsInRing =
    Config::kSplitInCluster && (Config::kStagedStore || Config::kEpilogueBytes == 0);
static_assert(!Config::kStagedStore ||
              Config::kEpilogueBytes == 4 * Config::kConsumers * StagedStore<Config>::kWarpBytes);
static_assert(!Config::kSplitInCluster ||
              ClusterSum::kBytes <=
                  (kPartialsInRing ? StageRing<Config>::kBytes : Config::kEpilogueBytes));
static_assert(StageRing<Config>::kBytes + Config::kEpilogueBytes +
                  Config::kStages * Config::kScaleBytes +
                  8 * (2 * Config::kStages + 1 + 4 * Config::kConsumers) <=
              Config::kSharedBytes);

// 384 threads enter with 168 registers each. ptxas does not check the sum, and a claim beyond it
// would wait for ever. The warps that load block scales need the producers' larger share.
constexpr bool kReallocateRegisters = Config::kThreads == 384;
constexpr int kHeldRegisters = 4 * Config::kGroups +
                               4 * Config::kPromotionBuffers * Config::kGroupsPerMma +
                               (Config::kWeightBits ? 32 + 8 * Config::kMmasM : 0) +
                               (Config::kTransposesRows ? 8 + 16 * Config::kMmasM : 0);
constexpr bool kManyAccumulators = !Config::kBlockScaled && kHeldRegisters > 176;
constexpr int kProducerRegisters = kManyAccumulators ? 24 : 40;
constexpr int kConsumerRegisters = kManyAccumulators ? 240 : 232;
static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 3 * 168);

// A tile's first wgmmas may run during the epilogue of the tile before. That needs registers which
// a formula would take, and it slows warpgroups that take turns.
constexpr bool kStartsAhead = Config::kScaleProducts && Config::kMmasM > 1 && !kFused &&
                              Config::kPromotionBuffers == 1 && sizeof(Config::Result) == 2 &&
                              Config::kStagedStore && Config::kPersistent && !Config::kStreamK &&
                              Config::kSplitK == 1 && !Config::kInterwave && !Config::kPingPong;

#if CKTUNE_SPLIT_IN_MEMORY
// The second pass of a split that no cluster holds. A block adds one group of one warpgroup.
CKTUNE_KERNEL add_slices(u8* workspace, const __grid_constant__ Output<Config> c,
                         const __grid_constant__ Extent extent) {
  const u32 index = blockIdx.x % Config::kGroups;
  const u32 mma = index % Config::kMmasM;
  const u32 group = index / Config::kMmasM;
  const u32 consumer = blockIdx.x / Config::kGroups % Config::kTileConsumers;
  const u32 warp = threadIdx.x / 32;
  const u32 block = blockIdx.x / (Config::kGroups * Config::kTileConsumers);
  const TileScheduler<Config> scheduler(extent, block);
  const Tile tile = scheduler.tile(scheduler.cluster);
  const WarpgroupOffset<Config> offset(consumer);
  const WarpOrigin origin{tile.batch, int(tile.row + 64 * offset.mma + 16 * warp),
                          tile.column + offset.column};
  if constexpr (Config::kDependentLaunch) {
    release_next_kernel();
    wait_for_previous_kernel();
  }

  Config::Sum total[4] = {};
#pragma unroll 16
  for (u32 slice = 0; slice < Config::kSplitK; ++slice) {
    WorkspacePartials<Config>(workspace, slice * scheduler.units * Config::kClusterBlocks + block,
                              4 * consumer + warp)
        .add_to(total, mma, group);
  }
  recompute_nans<Config>(total, extent, origin, mma, group);
  Scaling<Config>{c, extent, origin, c.factor()}.apply(total, mma, group);
  DirectStore<Config>(c, extent, origin).store(total, mma, group);
}
CKTUNE_EXPORT(add_slices)
#endif

// B, in a model the weights, starts for L2 while the barriers are set up and the previous kernel
// drains. L2 is coherent, so this is safe even if that kernel is still writing B.
CKTUNE_INLINE void prefetch_b(const TensorMap& row_map, const TensorMap& column_map,
                              const TileScheduler<Config>& scheduler, WorkItem item, Tile tile) {
  CKTUNE_NO_UNROLL
  for (int step = 0; step < smaller<int>(Config::kPrefetchSteps, item.steps); ++step) {
    const int k = (item.first_step + step) * Config::kTileK;
    if constexpr (Config::kSwapped) {
      const RowTile rows{row_map, int(scheduler.cluster_column)};
      rows.prefetch(tile.row, k, tile.batch & scheduler.extent.row_batches);
    } else {
      const ColumnTile columns{column_map, int(scheduler.cluster_row)};
      columns.prefetch(tile.column, k, tile.batch & scheduler.extent.column_batches);
    }
  }
}

CKTUNE_INLINE void produce(const TensorMap& row_map, const TensorMap& column_map,
                           const TileScheduler<Config>& scheduler, StageRing<Config> ring,
                           WorkItem item, Tile tile) {
  RowTile rows{row_map, int(scheduler.cluster_column)};
  ColumnTile columns{column_map, int(scheduler.cluster_row)};
  for (u32 i = 0; i < Config::kClusterN; ++i)
    rows.multicast_mask |= 1 << scheduler.rank_of(scheduler.cluster_row, i);
  for (u32 i = 0; i < Config::kClusterM; ++i)
    columns.multicast_mask |= 1 << scheduler.rank_of(i, scheduler.cluster_column);

  const Extent& extent = scheduler.extent;
  if constexpr (Config::kDependentLaunch) wait_for_previous_kernel();
  while (item.steps) {
    const int end = (item.first_step + item.steps) * Config::kTileK;
    const Window window = extent.window(tile.batch);
    int k = item.first_step * Config::kTileK;
    CKTUNE_NO_UNROLL
    while (k < end) {
      ring.empty().wait(ring.phase ^ 1);  // Passes at once on the first lap.
      const Barrier full = ring.full();
      full.arrive_and_expect(extent.step_bytes);
#if CKTUNE_HALO
      const Depth depth = depth_with_halo<Config>(window, k);
#else
      const int depth = k;
#endif
      rows.load(ring.row_tile(), tile.row, depth, tile.batch & extent.row_batches, window, full);
      columns.load(ring.column_tile(), tile.column, depth, tile.batch & extent.column_batches,
                   window, full);
      k += Config::kTileK;
      ring.advance();
    }
    item = scheduler.next(item);
    tile = scheduler.tile(item.unit);
  }
  if constexpr (Config::kDependentLaunch && !Config::kReleaseEarly) release_next_kernel();
  if constexpr (Config::kMulticastBlocks > 1) {
    // Other blocks still signal this one's barriers, so it must not exit before they have.
    CKTUNE_NO_UNROLL
    for (int i = 0; i < Config::kStages; ++i) {
      ring.empty().wait(ring.phase ^ 1);
      ring.advance();
    }
  }
}

CKTUNE_INLINE void consume(int warp, const Output<Config>& c, const TensorMap& output_map,
                           u8* workspace, const ClusterExchange& exchange,
                           const TileScheduler<Config>& scheduler, StageRing<Config> ring) {
  const int consumer = warp / 4, tile_warp = warp % Config::kTileWarps;
  const WarpgroupOffset<Config> offset(consumer);
  StagedStore<Config> staged{c, scheduler.extent, output_map,
                             ring.epilogue_space() + warp * StagedStore<Config>::kWarpBytes,
                             ring.old_landed(warp)};
#if defined(CKTUNE_BLOCK_SCALED)
  const ScaleReader<Config> scale_reader(warp);
#endif
  // A shuffle keeps ptxas from reading the base again, from a special register, in every step.
  if constexpr (Config::kFloat8) ring.base = __shfl_sync(~0u, ring.base, 0);
  WorkItem item = scheduler.first();
  const auto skip_item = [&] {
    ring.skip(item.steps);
    item = scheduler.next(item);
  };
  if (Config::kPingPong && consumer == 1) skip_item();
  if constexpr (Config::kDependentLaunch) wait_for_previous_kernel();
  const Config::Sum factor = c.factor();  // Any scales arrive while the first stage does.
  if (Config::kInterwave && consumer == 1) OrderedBarrier{consumer}.signal();

  constexpr bool kLooksAhead = Config::kFloat8 && Config::kPersistent && !Config::kStreamK;
  UpcomingTiles<Config> upcoming;
  PromotingLoop<Config, TileScheduler<Config>, kStartsAhead> promoting(scheduler, ring, consumer);
  if constexpr (kStartsAhead) {
    if (item.steps) promoting.start_ahead();
  }
  for (bool second = consumer == 1; item.steps; second = true) {
    const Tile tile = kLooksAhead ? upcoming.take(scheduler, item.unit) : scheduler.tile(item.unit);
    const WarpOrigin origin{tile.batch, tile.row + 64 * offset.mma + warp % 4 * 16,
                            tile.column + offset.column};
    const Scaling<Config> scaling{c, scheduler.extent, origin, factor};
    const WorkItem next = scheduler.next(item);
    const auto signal_other_consumer = [&] {
      if (Config::kPingPong && next.steps) OrderedBarrier{consumer}.signal();
    };
    scaling.prefetch();
    FusedEpilogue<Config>::prefetch(c, scheduler.extent, origin);
    if (Config::kPingPong && second) OrderedBarrier{consumer}.wait();
    Accumulators<Config> sums;
#if defined(CKTUNE_BLOCK_SCALED)
    multiply_block_scaled<Config>(sums, promoting, scale_reader, tile.column, item.steps);
    signal_other_consumer();
#elif CKTUNE_HALO
    multiply_with_halo<Config>(sums, scheduler, ring, offset, item, signal_other_consumer);
#else
    if constexpr (Config::kFloat8) {
      promoting.multiply(sums, NoScales{}, item.steps);
      signal_other_consumer();
    } else if constexpr (Config::kWeightBits) {
      multiply_dequantising<Config>(sums, scheduler, ring, offset, item.steps,
                                    signal_other_consumer);
    } else if constexpr (Config::kTransposesRows) {
      multiply_transposing<Config>(sums, scheduler, ring, offset, item.steps,
                                   signal_other_consumer);
    } else if constexpr (Config::kConvertsIntegers) {
      multiply_and_convert<Config>(sums, scheduler, ring, offset, item.steps,
                                   signal_other_consumer);
    } else {
      multiply<Config>(sums, scheduler, ring, offset, item.steps, signal_other_consumer);
    }
#endif
    if constexpr (kStartsAhead) {
      if (next.steps) promoting.start_ahead();
    }

    if constexpr (kPartialsInRing) cluster_sync();
    if constexpr (Config::kSplitInMemory) {
      WorkspacePartials<Config>(workspace, blockIdx.x, tile_warp).write(sums);
    } else if constexpr (Config::kSplitInCluster && !Config::kStagedStore) {
      SumByGroup<Config>{exchange}.store(sums, scaling);
    } else if (Config::kSplitInCluster
                   ? SumByWarp<Config>{exchange}.gather(sums, warp)
                   : !Config::kStreamK || reduce_stream_k<Config>(sums, scheduler.stream_k(), item,
                                                                  workspace, tile_warp)) {
      if (needs_recomputing<Config>(sums, scheduler.extent, origin)) {
        store_recomputing<Config>(sums, c, scheduler.extent, origin);
      } else {
        scaling.apply(sums);
        if constexpr (Config::kStagedStore) {
          staged.store(sums, origin);
        } else {
          DirectStore<Config>(c, scheduler.extent, origin).store(sums);
        }
      }
    }
    if constexpr (!Config::kPersistent) break;
    item = next;
    if (Config::kPingPong && item.steps) skip_item();
  }
  if constexpr (kStartsAhead) wgmma_wait<0>();
  if (Config::kInterwave && consumer == 0) OrderedBarrier{consumer}.wait();
  if constexpr (Config::kStagedStore) staged.drain();
}

CKTUNE_INLINE void initialise_barriers(const StageRing<Config>& ring, const ClusterSum& sum) {
  ring.initialise_barriers(1 + kScaleArrivals<Config>);
  if constexpr (Config::kStagedStore) {
    CKTUNE_UNROLL
    for (int warp = 0; warp < 4 * Config::kConsumers; ++warp) ring.old_landed(warp).initialise(1);
  }
  if constexpr (Config::kSplitInCluster) {
    sum.landed.initialise(1);
    sum.landed.arrive_and_expect(sum.incoming_bytes());
  }
  Barrier::publish_initialisation();
}

// A block may signal another's barriers only once those are set up. With multicast its first load
// does that. Otherwise only its partial sums do, and those in the ring follow a barrier anyway.
constexpr bool kLoadsWaitForCluster = Config::kMulticastBlocks > 1;
constexpr bool kSumsWaitForCluster =
    !kLoadsWaitForCluster && Config::kSplitInCluster && !kPartialsInRing;

CKTUNE_INLINE void wait_for_barriers() {
  named_barrier_sync(0, Config::kThreads);
  if constexpr (kLoadsWaitForCluster) cluster_sync();
  if constexpr (kSumsWaitForCluster) cluster_arrive();
}

CKTUNE_KERNEL_OF(Config::kThreads)
gemm(const __grid_constant__ TensorMap row_map, const __grid_constant__ TensorMap column_map,
     const __grid_constant__ TensorMap output_map, u8* workspace,
     const __grid_constant__ Output<Config> c, const __grid_constant__ Extent extent) {
  // The swizzle acts on absolute addresses, and repeats every 1024 bytes.
  extern __shared__ __align__(1024) u8 shared[];
  const StageRing<Config> ring{u32(__cvta_generic_to_shared(shared))};
  const TileScheduler<Config> scheduler(extent, blockIdx.x);
  const ClusterSum cluster_sum{{kPartialsInRing ? ring.base : ring.epilogue_space(),
                                ring.partials_landed(), int(scheduler.slice),
                                int(blockIdx.x % Config::kMulticastBlocks)}};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // The shuffle marks it as uniform.
  constexpr int kProducerWarp = 4 * Config::kConsumers;

  if constexpr (Config::kDependentLaunch && Config::kReleaseEarly) release_next_kernel();
  if (warp >= kProducerWarp) {
    if (warp == kProducerWarp && elect_one()) {
      prefetch_map(row_map);
      prefetch_map(column_map);
      if constexpr (Config::kStagedStore) prefetch_map(output_map);
    }
    const WorkItem item = scheduler.first();
    const Tile tile = scheduler.tile(item.unit);
    if (Config::kPrefetchSteps > 0 && warp == kProducerWarp && elect_one())
      prefetch_b(row_map, column_map, scheduler, item, tile);
    wait_for_barriers();
    if constexpr (kReallocateRegisters) release_registers<kProducerRegisters>();
#if defined(CKTUNE_BLOCK_SCALED)
    // It comes first, so that ptxas knows the warp to be converged and uses uniform registers.
    if (warp > kProducerWarp) supply_block_scales(scheduler, ring, warp - kProducerWarp - 1);
#endif
    if (warp == kProducerWarp && elect_one())
      produce(row_map, column_map, scheduler, ring, item, tile);
    if constexpr (kSumsWaitForCluster) {
      __syncwarp();
      cluster_wait();
    }
    if constexpr (kPartialsInRing) {
      __syncwarp();
      cluster_sync();
    }
  } else {
    if (warp == 0 && elect_one()) initialise_barriers(ring, cluster_sum);
    wait_for_barriers();
    if constexpr (kSumsWaitForCluster) cluster_wait();
    if constexpr (kReallocateRegisters) claim_registers<kConsumerRegisters>();
    consume(warp, c, output_map, workspace, cluster_sum, scheduler, ring);
  }
}
CKTUNE_EXPORT(gemm)

constexpr reflect::Shape oriented(int rows, int columns, int depth) {
  return {Config::kSwapped ? columns : rows, Config::kSwapped ? rows : columns, depth};
}

constexpr const char* b_type_name() {
  if (Config::kWeightBits) return Config::kMicroscaled ? "mxfp4" : "int4";
  return reflect::type_name<
      Either<Config::kSwapped, Config::RowElement, Config::ColumnElement>::Type>();
}

CKTUNE_DATA reflect::Instance cktune_instance =
    reflect::Instance("hopper")
        .with("dtype",
              reflect::type_name<
                  Either<Config::kSwapped, Config::ColumnElement, Config::RowElement>::Type>())
        .with_layout(kARowMajor, kBRowMajor)
        .with("pipeline", Config::kPingPong ? "pingpong" : "tma")
        .with("b_dtype", b_type_name())
        .with("out_dtype", reflect::type_name<Config::Result>())
        .with("tile", oriented(Config::kTileM, Config::kTileN, Config::kTileK))
        .with("swap", Config::kSwapped)
        .with("wave", oriented(Config::kWarpgroupsM, Config::kWarpgroupsN, 1))
        .with("warp", oriented(64, Config::kWgmmaN, 32 / sizeof(Config::RowElement)))
        .with("scheduler", Config::kInterwave ? "interwave" : "auto")
        .with("split_k", Config::kSplitK)
        .with("epilogue", Config::kStagedStore ? "cshuffle" : "default")
        .with("persistent", Config::kPersistent)
        .with("stream_k", Config::kStreamK)
        .with("cluster", oriented(Config::kClusterM, Config::kClusterN, 1))
        .with("placed", Config::kPlaced)
        .with("stages", Config::kAllStages ? 0 : Config::kStages)
        .with("dependent_launch", !Config::kDependentLaunch ? "off"
                                  : Config::kReleaseEarly   ? "early"
                                                            : "late")
        .with("prefetch", Config::kPrefetchSteps)
        .with_unless_zero("halo", Config::kHalo);

}  // namespace hopper
