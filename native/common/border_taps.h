// The one case in which an implicit GEMM multiplies a filler by real data (see non_finite.h). In
// bwd_data, a pixel near the border of dx has taps that fall outside dy. They load zeros, which
// meet real weights.
//
// A weight that is not finite makes its whole column of the product infinite or NaN. So a kernel
// needs to check only one row of its sums.
#pragma once
#include "common/non_finite.h"
#include "common/views.h"

#if defined(CKTUNE_CONVOLUTION)

constexpr bool kBackwardData = kARowMajor && kBRowMajor;

// Otherwise the filter has a single tap, which always falls inside dy.
CKTUNE_INLINE bool has_taps_outside(const Window& window) {
  bool several = false;
  CKTUNE_UNROLL
  for (int i = 0; i < kRank; ++i) several |= window.axes[i].filter > 1;
  return several;
}

// The terms of bwd_data for one batch of the product, from `begin` to `end` along K.
struct BackwardDataTerms {
  const Stored *dy, *w;  // The whole tensors.
  const Window& window;  // The batch's own.
  u32 group, columns, begin, end;

  // One element of the product, without the taps that fall outside dy. load(address) gives a float.
  template <class Load>
  CKTUNE_INLINE float sum(u32 row, u32 column, Load load) const {
    i64 filter_size = columns;
    CKTUNE_UNROLL
    for (int i = 0; i < kRank; ++i) filter_size *= window.axes[i].filter;
    const u32 first_filter = group * window.filters, last = smaller(end, window.length);
    const WindowView pixels{{dy + first_filter, window.groups.value * window.filters, 0, window}};
    const FilterView weights{{w + first_filter * filter_size, filter_size, columns, window}};
    const Position position = window.position(row);

    float total = 0;
    CKTUNE_NO_UNROLL
    for (u32 k = begin; k < last && !is_nan(total);) {
      const Tap tap = window.tap(k);
      const Address pixel = pixels.at(position, tap);
      if (pixel.inside && tap.channel < window.filters) {
        total += load(pixel.pointer) * load(weights.at(tap, column).pointer);
        ++k;
      } else {
        k += window.channels.value - tap.channel;  // On to the next tap.
      }
    }
    return total;
  }
};

#endif
