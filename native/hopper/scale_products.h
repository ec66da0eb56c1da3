// Block scales for large tiles, whose consumers have no time to spare between their wgmmas.
//
// The producer warpgroup's three idle warps multiply A's scales by B's, and put the products into
// shared memory. A consumer then only loads a pair of them for each block of B that its tile meets.
#pragma once
#include "hopper/block_scales.h"

namespace hopper {

// One slab's products: for each block of B, those of all the tile's rows, in SlabScales' order.
template <class Config>
struct SlabProducts {
  static constexpr int kBlockBytes = 4 * Config::kTileM;
  static constexpr int kBytes = Config::kScaleProducts * kBlockBytes;
  static constexpr int kSlabs = Config::kTileK / kScaleBlock;  // In a stage.
  // The warps take slabs in turn. None may skip a whole lap of the ring, since a barrier tells only
  // the parity of its phase.
  static constexpr int kWarps = smaller(3, Config::kStages* kSlabs);
};

// The loop of one of those warps. It loads before it waits for the stage, which hides the latency.
// Lines and blocks outside an operand take the last one's scale, as in load_block_scales().
template <class Config, class Scheduler>
CKTUNE_INLINE void write_scale_products(const ScaleMatrix& a, const ScaleMatrix& b,
                                        const Scheduler& scheduler, StageRing<Config> ring,
                                        u32 warp) {
  using Slab = SlabProducts<Config>;
  constexpr int kPasses = Config::kTileM / 32;
  static_assert(!Config::kSwapped && Config::kWarpgroupsN == 1 && Config::kThreads == 384);
  static_assert(Config::kScaleBytes == Slab::kSlabs * Slab::kBytes);
  if (warp >= Slab::kWarps) return;
  const Extent& extent = scheduler.extent;
  const u32 last_row = extent.rows - 1;
  const u32 last_b_line = u32(extent.columns - 1) / kScaleBlock;
  const u32 last_block = u32(extent.depth - 1) / kScaleBlock;
  if constexpr (Config::kDependentLaunch) wait_for_previous_kernel();

  u32 slab = warp;  // Counted from the start of the work item.
  ring.skip(warp / Slab::kSlabs);
  for (auto item = scheduler.first(); item.steps; item = scheduler.next(item)) {
    const auto tile = scheduler.tile(item.unit);
    const u32 first_row = tile.row + SlabScales<Config>::line_of(lane());
    CKTUNE_NO_UNROLL
    for (; slab < item.steps * Slab::kSlabs; slab += Slab::kWarps) {
      const u32 block = smaller(item.first_step * Slab::kSlabs + slab, last_block);
      const u32 a_first = tile.batch * a.batch_step + block * a.block_step;
      const u32 b_first = tile.batch * b.batch_step + block * b.block_step;
      float of_rows[kPasses], of_columns[Config::kScaleProducts];
      CKTUNE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const u32 row = smaller(first_row + 32 * pass, last_row);
        of_rows[pass] = load_global<float>(a.data + (a_first + row * a.line_step));
      }
      CKTUNE_UNROLL
      for (int i = 0; i < Config::kScaleProducts; ++i) {
        const u32 line = smaller(u32(tile.column) / kScaleBlock + i, last_b_line);
        of_columns[i] = load_global<float>(b.data + (b_first + line * b.line_step));
      }

      ring.empty().wait(ring.phase ^ 1);
      const u32 place = slab % Slab::kSlabs;
      const u32 to = ring.scales() + place * Slab::kBytes + 4 * lane();
      CKTUNE_UNROLL
      for (int i = 0; i < Config::kScaleProducts; ++i) {
        CKTUNE_UNROLL
        for (int pass = 0; pass < kPasses; ++pass)
          store_element(to + i * Slab::kBlockBytes + 4 * 32 * pass, of_rows[pass] * of_columns[i]);
      }
      __syncwarp();
      if (lane() == 0) ring.full().arrive();
      ring.skip((place + Slab::kWarps) / Slab::kSlabs);
    }
    slab -= item.steps * Slab::kSlabs;
  }
}

// As ScaleReader, for a tile that starts kStart columns into a block of B.
template <class Config, int kStart>
struct ProductReader {
  using Slab = SlabProducts<Config>;
  static constexpr int kBlocks = ceil_div(kStart + Config::kWgmmaN, kScaleBlock);
  static_assert(kBlocks <= Config::kScaleProducts);

  struct Scales {
    Pack<float, 2> of_block[kBlocks];  // The thread's two rows'.

    CKTUNE_INLINE void promote(MmaAccumulators<Config>& sums,
                               const MmaAccumulators<Config>& chunk) const {
      CKTUNE_UNROLL
      for (int i = 0; i < 4 * Config::kGroupsPerMma; ++i)
        sums[i] += of_block[(kStart + i / 4 * 8) / kScaleBlock].at[i / 2 % 2] * chunk[i];
    }
  };

  u32 offset;  // In bytes, for the warpgroup's first wgmma.

  CKTUNE_INLINE Scales read(const StageRing<Config>& ring, int mma, int slab) const {
    const u32 first = ring.scales() + slab * Slab::kBytes + offset + 4 * 64 * mma;
    Scales scales;
    CKTUNE_UNROLL
    for (int i = 0; i < kBlocks; ++i)
      scales.of_block[i] = load_element<Pack<float, 2>>(first + i * Slab::kBlockBytes);
    return scales;
  }
};

// Registers cannot be indexed, so there is a main loop for each place in a block of B where a tile
// can start. Calls visit(the reader for a tile that starts at `column`).
template <class Config, int kFirst = 0, int kEnd = kScaleBlock, class Visit>
CKTUNE_INLINE void with_product_reader(u32 column, u32 offset, Visit visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == Config::kScaleSegment) {
    visit(ProductReader<Config, kFirst>{offset});
  } else if (column % kScaleBlock < kMiddle) {
    with_product_reader<Config, kFirst, kMiddle>(column, offset, visit);
  } else {
    with_product_reader<Config, kMiddle, kEnd>(column, offset, visit);
  }
}

}  // namespace hopper
