// The main loop of a GEMM with block scales.
#pragma once
#include "hopper/main_loop.h"
#include "hopper/scale_products.h"

namespace hopper {

// As multiply_promoting(), with scales. A warpgroup has only the time of the other's wgmmas to
// promote a chunk and issue the next, so all else is done while its own are running: reading the
// scales, and making the next stage's descriptors and testing its barrier.
template <class Config, class Scheduler, class Reader>
CKTUNE_INLINE void add_scaled_steps(Accumulators<Config>& sums, const Scheduler& scheduler,
                                    StageRing<Config>& ring, const Reader& reader, int consumer,
                                    int steps) {
  constexpr int kMmasM = Config::kMmasM;
  constexpr int kChunks = Stage<Config>::kSlabs * kMmasM;
  constexpr int kLag = Config::kPromotionBuffers == 2 ? 1 : 0;
  const WarpgroupOffset<Config> offset(consumer);
  MmaAccumulators<Config> buffers[kLag + 1];
  Stage<Config> stage(ring, offset, false);

  const auto start = [&](int chunk, auto after_first) {
    start_chunk<Config>(buffers[chunk % (kLag + 1)], stage, chunk, consumer, after_first);
  };

  // Returns whether the next stage has landed.
  const auto multiply_stage = [&] {
    const Barrier empty = ring.empty();
    bool has_landed = false;
    if constexpr (kLag) start(0, [] {});
    CKTUNE_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const bool is_last = chunk + 1 == kChunks;
      typename Reader::Scales scales;
      const auto read_scales = [&] { scales = reader.read(ring, chunk % kMmasM, chunk / kMmasM); };
      if constexpr (Config::kScaleProducts && !kLag) {
        start(chunk, read_scales);
      } else {
        read_scales();
        if (chunk + kLag < kChunks) start(chunk + kLag, [] {});
      }
      if (is_last) {
        ring.advance();
        stage = Stage<Config>(ring, offset, false);
        fence_operand(stage.rows);  // Or the compiler would make them at the top of the loop.
        fence_operand(stage.columns);
        has_landed = ring.full().has_passed(ring.phase);
        wgmma_wait<0>();
      } else {
        wgmma_wait<kLag>();
      }
      MmaAccumulators<Config>& buffer = buffers[chunk % (kLag + 1)];
      fence_operand(buffer);
      if (is_last) release_stage<Config>(empty, scheduler);
      scales.promote(sums[chunk % kMmasM], buffer);
      // Without this fence the compiler would put all the FMAs last.
      if constexpr (kLag) fence_operand(sums[chunk % kMmasM]);
    }
    return has_landed;
  };

  // While the loads keep ahead, only the inner loop's one branch lies between two stages.
  CKTUNE_NO_UNROLL
  do {
    ring.full().wait(ring.phase);
    bool has_landed;
    CKTUNE_NO_UNROLL
    do {
      has_landed = multiply_stage();
      --steps;
    } while (has_landed && steps);
  } while (steps);
}

// For the tile that starts at `column`.
template <class Config, class Scheduler>
CKTUNE_INLINE void multiply_block_scaled(Accumulators<Config>& sums, const Scheduler& scheduler,
                                         StageRing<Config>& ring, const ScaleReader<Config>& reader,
                                         int consumer, int column, int steps) {
  for_each_group(sums, [](auto* four, int, int) { four[0] = four[1] = four[2] = four[3] = 0; });
  const auto add_steps = [&](const auto& chosen) {
    add_scaled_steps<Config>(sums, scheduler, ring, chosen, consumer, steps);
  };
  if constexpr (Config::kScaleProducts) {
    with_product_reader<Config>(column, reader.a_offset, add_steps);
  } else {
    add_steps(reader);
  }
}

// What the producer warpgroup's other warps do, numbered from zero.
template <class Config, class Scheduler>
CKTUNE_INLINE void supply_block_scales(const ScaleMatrix& a, const ScaleMatrix& b,
                                       const Scheduler& scheduler, StageRing<Config> ring,
                                       int warp) {
  if constexpr (Config::kScaleProducts) {
    write_scale_products(a, b, scheduler, ring, warp);
  } else if (warp == 0) {
    load_block_scales(a, b, scheduler, ring);
  }
}

// How many arrivals they add to a stage's full barrier: one for each slab, or for each lane.
template <class Config>
constexpr int kScaleArrivals = Config::kScaleProducts ? SlabProducts<Config>::kSlabs
                               : Config::kBlockScaled ? 32
                                                      : 0;

}  // namespace hopper
