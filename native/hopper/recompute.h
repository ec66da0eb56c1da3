// Recomputing the NaNs among the finished sums of bwd_data. See common/border_taps.h.
#pragma once
#include "common/border_taps.h"
#include "hopper/output.h"

namespace hopper {

#if defined(CKTUNE_CONVOLUTION)

// Where a thread's accumulator lies in the product, given its index in one wgmma.
template <class Config>
struct AccumulatorPosition {
  using Sum = typename Config::Sum;

  const Extent& extent;
  int batch, row, column;

  CKTUNE_INLINE AccumulatorPosition(const Extent& extent, WarpOrigin origin, int mma, int index)
      : extent(extent),
        batch(origin.batch),
        row(origin.row + 64 * mma + index / 2 % 2 * 8 + lane() / 4),
        column(origin.column + index / 4 * 8 + lane() % 4 * 2 + index % 2) {}

  CKTUNE_INLINE bool inside() const { return row < extent.rows && column < extent.columns; }
  CKTUNE_INLINE u32 pixel() const { return Config::kSwapped ? column : row; }
  CKTUNE_INLINE u32 channel() const { return Config::kSwapped ? row : column; }

  CKTUNE_INLINE Sum recomputed() const {
    const Window window = extent.window(batch);
    const u32 channels = extent.filter_channels;
    const BackwardDataTerms terms{extent.a, extent.b, window,       window.group(batch),
                                  channels, 0,        window.length};
    return terms.sum(pixel(), channel(),
                     [](const Stored* from) { return widen(load_global<Stored>(from)); });
  }
};

// For one group of sums that a split of K has added up.
template <class Config>
CKTUNE_INLINE void recompute_nans(typename Config::Sum (&four)[4], const Extent& extent,
                                  WarpOrigin origin, int mma, int group) {
  if constexpr (kBackwardData) {
    if (__builtin_expect(!is_nan(four[0] + four[1] + four[2] + four[3]), true)) return;
    // A rolled loop keeps the code short. The sums rotate, since registers cannot be indexed.
    CKTUNE_NO_UNROLL
    for (int i = 0; i < 4; ++i) {
      const AccumulatorPosition<Config> place(extent, origin, mma, 4 * group + i);
      const auto sum = is_nan(four[0]) && place.inside() ? place.recomputed() : four[0];
      four[0] = four[1];
      four[1] = four[2];
      four[2] = four[3];
      four[3] = sum;
    }
  }
}

// Whether a warp must take store_recomputing(). Each thread checks the channels of its first pixel.
template <class Config>
CKTUNE_INLINE bool needs_recomputing(const Accumulators<Config>& sums, const Extent& extent,
                                     WarpOrigin origin) {
  if (!kBackwardData || !has_taps_outside(extent.all)) return false;
  NonFiniteCheck check;
  if constexpr (Config::kSwapped) {
    CKTUNE_UNROLL
    for (int mma = 0; mma < Config::kMmasM; ++mma) check.add(sums[mma][0], sums[mma][2]);
  } else {
    CKTUNE_UNROLL
    for (int group = 0; group < Config::kGroupsPerMma; ++group)
      check.add(sums[0][4 * group], sums[0][4 * group + 1]);
  }
  // Pixels outside the product may come from stale shared memory.
  return __any_sync(~0u,
                    check.found() && AccumulatorPosition<Config>(extent, origin, 0, 0).inside());
}

// Takes the place of the epilogue. It leaves the accumulators unchanged: if they could come from a
// slow path, ptxas would spill the largest tiles on the common one.
template <class Config>
CKTUNE_INLINE void store_recomputing(const Accumulators<Config>& sums, const Output<Config>& c,
                                     const Extent& extent, WarpOrigin origin) {
  using Sum = typename Config::Sum;
  using Result = typename Config::Result;
  constexpr int kEach = 4 * Config::kGroupsPerMma;
  const Window window = extent.window(origin.batch);
  Result* first = c.data + window.group(origin.batch) * c.batch_stride;
  CKTUNE_NO_UNROLL
  for (int index = 0; index < Config::kMmasM * kEach; ++index) {
    Sum sum = 0;  // Registers cannot be indexed at run time.
    CKTUNE_UNROLL
    for (int i = 0; i < Config::kMmasM * kEach; ++i)
      sum = i == index ? sums[i / kEach][i % kEach] : sum;
    const AccumulatorPosition<Config> place(extent, origin, index / kEach, index % kEach);
    const i64 line = window.line<kScatters<Config>>(place.pixel());
    if (!place.inside() || line < 0) continue;
    Result value;
    narrow(value, is_nan(sum) ? place.recomputed() : sum);
    store_global(first + line * c.ld + place.channel(), value);
  }
  __syncwarp();
}

#else

template <class Config>
CKTUNE_INLINE void recompute_nans(typename Config::Sum (&)[4], const Extent&, WarpOrigin, int,
                                  int) {}
template <class Config>
CKTUNE_INLINE bool needs_recomputing(const Accumulators<Config>&, const Extent&, WarpOrigin) {
  return false;
}
template <class Config>
CKTUNE_INLINE void store_recomputing(const Accumulators<Config>&, const Output<Config>&,
                                     const Extent&, WarpOrigin) {}

#endif

}  // namespace hopper
