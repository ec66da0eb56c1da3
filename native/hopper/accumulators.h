// How a tile's sums lie in the consumers' registers.
#pragma once
#include "hopper/config.h"
#include "hopper/instructions.h"

namespace hopper {

// A thread's accumulators for one wgmma, which has 64 rows. They come in groups of four: element i
// of a group lies at (row + 8 * (i / 2), column + i % 2).
template <class Config>
using MmaAccumulators = typename Config::Sum[4 * Config::kGroupsPerMma];

// For all of a warpgroup's wgmmas along M. An index named `mma` counts those.
template <class Config>
using Accumulators = MmaAccumulators<Config>[Config::kMmasM];

constexpr int kGroupBytesPerWarp = 32 * 16;

// Where a consumer's part of a tile begins.
template <class Config>
struct WarpgroupOffset {
  int mma, column;

  CKTUNE_INLINE explicit WarpgroupOffset(int consumer)
      : mma(Config::kPingPong || Config::kWarpgroupsN > 1 ? 0 : consumer * Config::kMmasM),
        column(Config::kWarpgroupsN > 1 ? consumer * Config::kWgmmaN : 0) {}
};

// Where a warp's accumulators lie in C: 16 rows of each wgmma.
struct WarpOrigin {
  int batch, row, column;
};

CKTUNE_INLINE u32 lane() { return threadIdx.x % 32; }

// Calls visit(four sums, mma, group). The wgmmas are innermost: they share column addresses, which
// would spill if they were kept for a whole wgmma.
template <class Sum, int kMmas, int kCount, class Visit>
CKTUNE_INLINE void for_each_group(Sum (&sums)[kMmas][kCount], Visit visit) {
  CKTUNE_UNROLL
  for (int group = 0; group < kCount / 4; ++group) {
    CKTUNE_UNROLL
    for (int mma = 0; mma < kMmas; ++mma) visit(&sums[mma][4 * group], mma, group);
  }
}

template <class Sum>
CKTUNE_INLINE void add(Sum* four, const Sum* other) {
  CKTUNE_UNROLL
  for (int i = 0; i < 4; ++i) four[i] += other[i];
}

// For the accumulators of one wgmma, or of all.
template <class Item, int kCount>
CKTUNE_INLINE void fence_operand(Item (&sums)[kCount]) {
  CKTUNE_UNROLL
  for (int i = 0; i < kCount; ++i) fence_operand(sums[i]);
}

}  // namespace hopper
