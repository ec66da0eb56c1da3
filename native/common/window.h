// A convolution as a matrix product. One operand is a matrix that is never stored: it has a line
// for each position of the filter, and along the line each tap's channels.
//
//                  A                       B                       C
//   fwd            positions x window of x  w                       y
//   bwd_data       positions x window of dy w, a tap at a time      dx
//   bwd_weight     dy, transposed           positions x window of x dw
//
// The batch is the groups. With a stride, bwd_data falls into phases: the pixels of dx that lie
// alike between two positions, and so are reached by the same taps. Each phase is one more batch.
//
// cktune/kernels/window.py fills the structs.
#pragma once
#include "common/platform.h"

#if defined(CKTUNE_CONVOLUTION)

// Divides numbers under 2^31 by one multiplication.
struct Divisor {
  u32 value, multiplier, shift;

  CKTUNE_INLINE u32 quotient(u32 number) const { return u64{number} * multiplier >> shift; }
  CKTUNE_INLINE u32 remainder(u32 number) const { return number - quotient(number) * value; }

  // Splits off the last digit.
  CKTUNE_INLINE u32 take(u32& number) const {
    const u32 digit = remainder(number);
    number = quotient(number);
    return digit;
  }
};

// Tap t of position p is pixel `origin + p * step + t * reach` of the gathered tensor, which has
// `size` pixels, and is tap `first_tap + t * period` of the filter.
struct Axis {
  Divisor positions, taps, period;
  int size, step, origin, reach, filter, first_tap;
  int corner;  // The least of origin + t * reach, over all phases.

  // The rest is for phases, and `written` also for a halo. `common` divides the stride and the
  // dilation, and `inverse` is that of dilation / common, modulo the period.
  Divisor stride, common, fewer_taps;
  int inverse, pad, written, phase;

  // A tap reaches this phase if phase + pad - tap * dilation is a multiple of the stride. Returns
  // how many do.
  CKTUNE_INLINE u32 enter(u32 new_phase) {
    phase = new_phase;
    u32 units = phase + pad;
    const bool reached = common.take(units) == 0;
    first_tap = period.remainder(period.remainder(units) * inverse);
    origin = period.quotient(units - (period.value - first_tap) * reach) + reach;
    if (first_tap + (taps.value - 1) * period.value >= u32(filter)) taps = fewer_taps;
    return reached && first_tap < filter ? taps.value : 0;
  }
};

// A position's first pixel, or a tap's distance from it. `flat` counts through the whole tensor.
struct Position {
  int at[kRank];
  u32 image, flat;
};

struct Tap {
  int at[kRank];
  u32 channel, flat;
  u32 index;  // In the filter.
};

struct Window {
  Axis axes[kRank];  // Outermost first.
  Divisor channels, groups;
  u32 length;   // Of a line: taps times channels.
  u32 filters;  // Of a group.

  CKTUNE_INLINE u32 group(u32 batch) const { return kPhased ? groups.remainder(batch) : batch; }
  CKTUNE_INLINE u32 depth(u32 most) const { return kPhased ? length : most; }

  CKTUNE_INLINE Window of_batch(u32 batch) const {
    Window window = *this;
    if constexpr (kPhased) {
      u32 phases = groups.quotient(batch);
      window.length = channels.value;
      CKTUNE_UNROLL
      for (int i = kRank - 1; i >= 0; --i)
        window.length *= window.axes[i].enter(axes[i].stride.take(phases));
    }
    return window;
  }

  CKTUNE_INLINE Position position(u32 number) const {
    Position found;
    CKTUNE_UNROLL
    for (int i = kRank - 1; i >= 0; --i)
      found.at[i] = axes[i].origin + axes[i].positions.take(number) * axes[i].step;
    found.flat = found.image = number;
    CKTUNE_UNROLL
    for (int i = 0; i < kRank; ++i) found.flat = found.flat * axes[i].size + found.at[i];
    return found;
  }

  // `number` counts along a line.
  CKTUNE_INLINE Tap tap(u32 number) const {
    Tap found{{}, channels.take(number), 0, 0};
    u32 digits[kRank];
    CKTUNE_UNROLL
    for (int i = kRank - 1; i >= 0; --i) digits[i] = i ? axes[i].taps.take(number) : number;
    CKTUNE_UNROLL
    for (int i = 0; i < kRank; ++i) {
      const Axis& axis = axes[i];
      found.at[i] = digits[i] * axis.reach;
      found.flat = found.flat * axis.size + found.at[i];
      found.index = found.index * axis.filter +
                    (kPhased ? axis.first_tap + digits[i] * axis.period.value : digits[i]);
    }
    return found;
  }

  // Otherwise the pixel is padding.
  CKTUNE_INLINE bool inside(const Position& position, const Tap& tap) const {
    bool all = true;
    CKTUNE_UNROLL
    for (int i = 0; i < kRank; ++i) all &= u32(position.at[i]) + tap.at[i] < u32(axes[i].size);
    return all;
  }

  // Where a row of the product lies in C. The last positions of a phase, and the spare ones of a
  // kernel with a halo, may lie outside, which is -1.
  template <bool kScattered = kPhased>
  CKTUNE_INLINE i64 line(u32 row) const {
    if constexpr (!kScattered) return row;
    u32 pixel = 0, pitch = 1;
    bool all = true;
    CKTUNE_UNROLL
    for (int i = kRank - 1; i >= 0; --i) {
      const u32 at = axes[i].positions.take(row) * axes[i].stride.value + axes[i].phase;
      all &= at < u32(axes[i].written);
      pixel += at * pitch, pitch *= axes[i].written;
    }
    return all ? i64{row * pitch + pixel} : -1;
  }
};

#else

constexpr bool kPhased = false;

// A GEMM's operands are what they seem.
struct Window {
  u32 unused;

  CKTUNE_INLINE u32 group(u32 batch) const { return batch; }
  CKTUNE_INLINE u32 depth(u32 most) const { return most; }
  CKTUNE_INLINE Window of_batch(u32) const { return {}; }
  template <bool = false>
  CKTUNE_INLINE i64 line(u32 row) const {
    return row;
  }
};

#endif
