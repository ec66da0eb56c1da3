// A persistent grouped product. Weights are wgmma's rows and come by TMA. Tokens are its columns:
// they come by TMA too if they are sorted by group, and otherwise cp.async gathers them. Each tile
// takes the narrowest wgmma that holds its tokens, so a group costs only the work that it has.
#pragma once
#include "hopper/dequantising_loop.h"
#include "hopper/grouped_epilogue.h"
#include "hopper/main_loop.h"

namespace hopper {

struct SortedTokens {
  const TensorMap& map;  // Of [tokens, depth], with boxes of kTokenBox lines.
  int depth;
};

template <class Element>
struct GatheredTokens {
  const Element* data;     // [tokens, depth]
  const int* source_rows;  // For each token of the sorted order.
  int depth;
};

// A config that multiplies only the first kWidth columns of a stage.
template <class Config, int kWidth>
struct Narrowed : Config {
  static constexpr int kWgmmaN = kWidth;
  static constexpr int kGroupsPerMma = kWidth / 8;
};

template <class Config, class Tokens>
struct GroupedProduct {
  using Element = typename Config::ColumnElement;
  using Ring = StageRing<Config>;
  using Scheduler = GroupScheduler<Config>;

  static constexpr bool kSorted = kSame<Tokens, SortedTokens>;
  static constexpr int kBlocks = Scheduler::kBlocks;
  // A large tile's two warpgroups take turns at the epilogue, so that one of them can multiply
  // meanwhile. In a cluster that would hold up the other block's loads too.
  static constexpr bool kStaggered = Config::kKeepsLastStage && kBlocks == 1;
  static constexpr int kConsumerThreads = 128 * Config::kConsumers;
  static constexpr int kProducerThreads = Config::kThreads - kConsumerThreads;
  // As in hopper/gemm.hip. A producer that gathers needs a register for each token.
  static constexpr bool kReallocateRegisters = Config::kThreads == 384;
  static constexpr int kGatheringRegisters = Config::kTileN > 192 ? 56 : 40;
  static constexpr int kProducerRegisters = kSorted ? 24 : kGatheringRegisters;
  static constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;
  static constexpr int kWarpgroupStoreBytes =
      Config::kStoreBuffers * GroupedEpilogue<Config>::kBufferBytes;
  static_assert(Config::kKeepsLastStage
                    ? kWarpgroupStoreBytes == 64 * Config::kMmasM * 128
                    : Config::kEpilogueBytes == Config::kConsumers * kWarpgroupStoreBytes);
  static_assert(Ring::kBytes + Config::kEpilogueBytes + 16 * Config::kStages <=
                Config::kSharedBytes);

  const TensorMap& weights;
  const Tokens& input;
  const GroupedOutput<Element>& output;
  const experts::RowTiles& token_tiles;

  CKTUNE_INLINE int steps() const { return ceil_div<u32>(input.depth, Config::kTileK); }

  // The blocks of a cluster take turns to load a step's weights for all of them. The stage
  // expects `token_bytes` from TMA as well.
  CKTUNE_INLINE void load_weights(const Ring& ring, const GroupTile& tile, int k,
                                  u32 token_bytes = 0) const {
    using RowTile = typename Ring::RowTile;
    constexpr u16 kAllBlocks = (1 << kBlocks) - 1;
    if constexpr (Config::kWeightBits) {
      ring.full().arrive_and_expect(RowTile::kBlocks * RowTile::Block::kBytes + token_bytes);
    } else {
      ring.full().arrive_and_expect(RowTile::kBytes + token_bytes);
    }
    if (kBlocks > 1 && u32(k) / Config::kTileK % kBlocks != Scheduler::rank()) return;
    if constexpr (Config::kGated && Config::kRowsKMajor && !Config::kWeightBits) {
      // The map's dimensions are K, the three steps of a RowOrder from the smallest, and the group.
      CKTUNE_UNROLL
      for (int slab = 0; slab < Config::kTileK / 64; ++slab) {
        const u32 to = ring.row_tile() + slab * RowTile::kSlabBytes;
        const int at[5] = {k + 64 * slab, 0, 0, tile.first_row / 16, tile.group};
        if constexpr (kBlocks > 1) {
          tma_multicast_5d(to, weights, at, ring.full(), kAllBlocks);
        } else {
          tma_load_5d(to, weights, at, ring.full());
        }
      }
    } else if constexpr (kBlocks > 1) {
      using WholeTile =
          OperandTile<Element, Config::kTileM, Config::kTileK, Config::kRowsKMajor, 1, false>;
      WholeTile{weights, 0}.for_each_part(tile.first_row, {k, WholeTile::kLineElements}, tile.group,
                                          [&](int offset, Coordinates at) {
                                            tma_multicast(ring.row_tile() + offset, weights, at,
                                                          ring.full(), kAllBlocks);
                                          });
    } else {
      RowTile{weights, 0}.load(ring.row_tile(), tile.first_row, k, tile.group, Window{},
                               ring.full());
    }
  }

  // For one warp. It loads as many boxes as cover the tile's tokens. Here as below, the lines past
  // those hold other values, which reach only columns that are not stored.
  CKTUNE_INLINE void load_sorted(const Scheduler& scheduler, Ring& ring) const {
    using ColumnTile = typename Ring::ColumnTile;
    constexpr int kBoxBytes = Config::kTokenBox * Config::kTileK * sizeof(Element);
    for (u32 unit = scheduler.cluster(); unit < scheduler.units; unit += scheduler.clusters()) {
      const GroupTile tile = scheduler.tile(unit);
      const int boxes = ceil_div<u32>(larger(tile.tokens, 0), Config::kTokenBox);
      CKTUNE_NO_UNROLL
      for (int k = 0; k < input.depth; k += Config::kTileK) {
        ring.empty().wait(ring.phase ^ 1);  // Passes at once on the first lap.
        if (elect_one()) {
          load_weights(ring, tile, k, boxes * kBoxBytes);
          CKTUNE_NO_UNROLL
          for (int line = 0; line < tile.tokens; line += Config::kTokenBox) {
            const u32 to = ring.column_tile() + line * ColumnTile::kLineBytes;
            CKTUNE_UNROLL
            for (int slab = 0; slab < Config::kTileK / 64; ++slab) {
              const Coordinates at{k + 64 * slab, tile.first_token + line, 0};
              tma_load(to + slab * ColumnTile::kSlabBytes, input.map, at, ring.full());
            }
          }
        }
        ring.advance();
      }
    }
  }

  // Eight threads copy each 128-byte line.
  CKTUNE_INLINE void gather(const Scheduler& scheduler, Ring& ring, u32 thread) const {
    using ColumnTile = typename Ring::ColumnTile;
    constexpr int kPassTokens = kProducerThreads / 8;
    constexpr int kPasses = ceil_div(Config::kTileN, kPassTokens);
    const int own_token = thread / 8, own_vector = thread % 8;
    const u32 row_bytes = u32(input.depth) * u32{sizeof(Element)};

    for (u32 unit = scheduler.cluster(); unit < scheduler.units; unit += scheduler.clusters()) {
      const GroupTile tile = scheduler.tile(unit);
      const int tokens_left = tile.tokens - own_token;
      u32 sources[kPasses];
      CKTUNE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        sources[pass] = tile.first_token + own_token + pass * kPassTokens;
        if (pass * kPassTokens < tokens_left)
          sources[pass] = load_global<u32>(input.source_rows + sources[pass]);
      }
      CKTUNE_NO_UNROLL
      for (int k = 0; k < input.depth; k += Config::kTileK) {
        ring.empty().wait(ring.phase ^ 1);
        if (thread == 0) load_weights(ring, tile, k);
        CKTUNE_UNROLL
        for (int slab = 0; slab < Config::kTileK / 64; ++slab) {
          const int own_k = k + 64 * slab + 8 * own_vector;
          const u8* column = reinterpret_cast<const u8*>(input.data + own_k);
          CKTUNE_UNROLL
          for (int pass = 0; pass < kPasses; ++pass) {
            // Written so that the passes' addresses differ by constants.
            const u32 swizzle = (own_token + pass * kPassTokens % 8) % 8;
            const u32 own_start = ring.column_tile() + own_token * ColumnTile::kLineBytes +
                                  16 * (own_vector ^ swizzle);
            const u32 to = own_start + slab * ColumnTile::kSlabBytes +
                           pass * kPassTokens * ColumnTile::kLineBytes;
            // Without this fence the compiler keeps a 64-bit offset for each token, and spills.
            fence_operand(sources[pass]);
            const u8* from = column + u64{sources[pass]} * row_bytes;
            if (pass * kPassTokens < tokens_left) copy_vector(to, from, own_k < input.depth);
          }
        }
        ring.full().arrive_after_copies();
        ring.advance();
      }
    }
  }

  CKTUNE_INLINE void produce(const Scheduler& scheduler, Ring ring, u32 thread) const {
    if constexpr (kSorted) {
      if (__shfl_sync(~0u, thread / 32, 0) > 0) return;
      load_sorted(scheduler, ring);
    } else {
      gather(scheduler, ring, thread);
    }
    if constexpr (Config::kDependentLaunch && !Config::kReleaseEarly) release_next_kernel();
    if constexpr (!kSorted) wait_for_copies();
    if constexpr (kBlocks > 1) {
      // Other blocks still signal this one's barriers, so it must not exit before they have.
      CKTUNE_NO_UNROLL
      for (int i = 0; i < Config::kStages; ++i) {
        ring.empty().wait(ring.phase ^ 1);
        ring.advance();
      }
    }
  }

  // Each width has its own main loop and epilogue, since ptxas serialises wgmmas of several widths
  // that share accumulators. Widths below half a tile are coarser: there the weights set the time.
  template <int kWidth = 2 * Config::kWidthStep, class Issued>
  CKTUNE_INLINE void compute(const GroupTile& tile, const Scheduler& scheduler, const Ring& ring,
                             StoreBuffers& buffers, int consumer, Issued issued) const {
    if constexpr (kWidth < Config::kWgmmaN) {
      constexpr int kNext = kWidth + (2 * kWidth < Config::kWgmmaN ? 2 : 1) * Config::kWidthStep;
      if (tile.tokens > kWidth)
        return compute<kNext>(tile, scheduler, ring, buffers, consumer, issued);
    }
    using Own = Narrowed<Config, smaller(kWidth, Config::kWgmmaN)>;
    StageRing<Own> own_ring{ring.base, ring.stage, ring.phase};
    const WarpgroupOffset<Own> offset(consumer);
    Accumulators<Own> sums;
    if constexpr (Config::kWeightBits) {
      constexpr bool kOverlapSteps = Own::kWgmmaN >= Config::kNarrowestOverlapping;
      multiply_dequantising<Own, kOverlapSteps>(sums, scheduler, own_ring, offset, steps(), issued);
    } else {
      multiply<Own>(sums, scheduler, own_ring, offset, steps(), issued);
    }
    if constexpr (kStaggered) OrderedBarrier{consumer}.wait();
    if constexpr (Config::kKeepsLastStage) {
      // Only this warpgroup reads its own rows of weights, so the output can pass through there.
      Ring last = ring;
      last.skip(steps() - 1);
      buffers.start = last.row_tile() + 64 * offset.mma * Ring::RowTile::kLineBytes;
      GroupedEpilogue<Own>{output, buffers}.store(sums, tile, tile.first_row + 64 * offset.mma);
      fence_for_tma();
      __syncwarp();
      release_stage<Config>(last.empty(), scheduler);
    } else {
      GroupedEpilogue<Own>{output, buffers}.store(sums, tile, tile.first_row + 64 * offset.mma);
    }
    if constexpr (kStaggered) OrderedBarrier{consumer}.signal();
  }

  CKTUNE_INLINE void consume(const Scheduler& scheduler, Ring ring, int consumer) const {
    constexpr int kTurns = Config::kPingPong ? 2 : 1;
    constexpr int kFirstFreeBarrier = 3;  // After the block's own, and the OrderedBarrier's two.
    const int turn = consumer % kTurns;
    StoreBuffers buffers{ring.epilogue_space() + consumer * kWarpgroupStoreBytes,
                         kFirstFreeBarrier + consumer};
    ring.skip(turn * steps());
    const u32 clusters = scheduler.clusters(), first = scheduler.cluster() + turn * clusters;
    if (kStaggered && consumer == 1) OrderedBarrier{consumer}.signal();
    GroupTile next{};
    if (first < scheduler.units) next = scheduler.tile(first);
    for (u32 unit = first; unit < scheduler.units; unit += kTurns * clusters) {
      GroupTile tile = next;
      tile.tokens = __shfl_sync(~0u, tile.tokens, 0);  // The shuffle marks it as uniform.
      const auto issued = [&] {
        if (Config::kPingPong && unit + clusters < scheduler.units)
          OrderedBarrier{consumer}.signal();
        // Finding a tile takes loads and divisions, which the last wgmmas hide.
        next = scheduler.tile(smaller(unit + kTurns * clusters, scheduler.units - 1));
      };
      if (Config::kPingPong && unit != scheduler.cluster()) OrderedBarrier{consumer}.wait();
      compute(tile, scheduler, ring, buffers, consumer, issued);
      ring.skip(kTurns * steps());
    }
    if (kStaggered && consumer == 0) OrderedBarrier{consumer}.wait();
  }

  CKTUNE_INLINE void run() const {
    // The swizzle acts on absolute addresses, and repeats every 1024 bytes.
    extern __shared__ __align__(1024) u8 shared[];
    const Ring ring{u32(__cvta_generic_to_shared(shared))};
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);

    if constexpr (Config::kDependentLaunch && Config::kReleaseEarly) release_next_kernel();
    if (threadIdx.x == kConsumerThreads) {
      prefetch_map(weights);
      if constexpr (kSorted) prefetch_map(input.map);
    }
    if (__shfl_sync(~0u, threadIdx.x / 32, 0) == 0 && elect_one()) {
      ring.initialise_barriers(kSorted ? 1 : 1 + kProducerThreads);
      Barrier::publish_initialisation();
    }
    __syncthreads();
    if constexpr (kBlocks > 1) cluster_sync();
    if constexpr (Config::kDependentLaunch) wait_for_previous_kernel();
    const Scheduler scheduler(token_tiles, output.weight_rows);

    if (warpgroup == Config::kConsumers) {
      if constexpr (kReallocateRegisters) release_registers<kProducerRegisters>();
      produce(scheduler, ring, threadIdx.x - kConsumerThreads);
    } else {
      if constexpr (kReallocateRegisters) claim_registers<kConsumerRegisters>();
      consume(scheduler, ring, warpgroup);
    }
  }
};

}  // namespace hopper
