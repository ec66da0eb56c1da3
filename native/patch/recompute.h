// The slow path for sums that came out as NaN (see common/non_finite.h). The zeros that spread the
// filters out meet the inputs of other groups and pixels, and those that pad dy meet real inputs.
// These functions follow the convolution's definition instead, straight from global memory.
#pragma once
#include "common/non_finite.h"
#include "patch/layout.h"

namespace patch {

// Notices a NaN among runs of sums of type T.
template <class T>
struct NanCheck {
  bool any = false;
  u32 largest_pair = 0;  // Two 16-bit maxima, which keep a NaN.

  template <int kCount>
  CKTUNE_INLINE void add(Pack<T, kCount> run) {
#if defined(__CUDACC_RTC__)
    if constexpr (sizeof(T) == 2 && kCount > 1) {
      const auto pairs = bit_cast<Words<2 * kCount>>(run);
      CKTUNE_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        if constexpr (kSame<T, fp16>) {
          asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(largest_pair) : "r"(pairs.at[i]));
        } else {
          asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(largest_pair) : "r"(pairs.at[i]));
        }
      }
    } else
#endif
    {
      CKTUNE_UNROLL
      for (int i = 0; i < kCount; ++i) any |= is_nan(widen(run.at[i]));
    }
  }

  CKTUNE_INLINE bool found() const {
    if constexpr (sizeof(T) == 2) {
      const auto pair = bit_cast<Pack<T, 2>>(largest_pair);
      return any || is_nan(widen(pair.at[0])) || is_nan(widen(pair.at[1]));
    } else {
      return any;
    }
  }
};

CKTUNE_INLINE Sum load_widened(const Element* from) { return widen(load_global<Element>(from)); }

CKTUNE_INLINE Sum load_input(const Element* tensor, u32 image, int y, int x, u32 channel) {
  return load_widened(tensor + image * kInputImage + input_index(y, x, channel));
}

// Along one axis, the input that a tap reads for an output. It may lie outside the tensor, and is
// -1 where a stride keeps the tap from reaching this pixel of dx.
CKTUNE_INLINE int input_of(int output, int tap, int stride, int dilation, int pad) {
  if constexpr (!kBackwardData) return output * stride + tap * dilation - pad;
  const int distance = output + pad - tap * dilation;
  return distance % stride ? -1 : distance / stride;
}

// One element of y or dx. The padding of x counts as zeros, while dy has none.
CKTUNE_INLINE Sum direct_sum(const Element* from, const Element* w, u32 pixel, u32 channel) {
  const u32 image = pixel / kOutWidth / kOutHeight, group = channel / kOut;
  Sum sum = 0;
  CKTUNE_NO_UNROLL
  for (u32 term = 0; term < kTaps * kIn && !is_nan(sum); ++term) {
    const u32 tap = term / kIn, in = group * kIn + term % kIn;
    const int y =
        input_of(pixel / kOutWidth % kOutHeight, tap / kFilterW, kStrideH, kDilationH, kPadH);
    const int x = input_of(pixel % kOutWidth, tap % kFilterW, kStrideW, kDilationW, kPadW);
    const bool inside = u32(y) < kInHeight && u32(x) < kInWidth;
    if (kBackwardData && !inside) continue;
    const Weight weight =
        kBackwardData ? Weight{in, tap, channel % kOut} : Weight{channel, tap, term % kIn};
    const Sum input = inside ? load_input(from, image, y, x, in) : 0;
    sum += input * load_widened(w + weight.index());
  }
  return sum;
}

// One part of a weight's gradient: that of one worker's patches, at one pixel of the footprint.
CKTUNE_INLINE Sum direct_part(const Element* dy, const Element* x, i64 weight, u32 part,
                              u32 workers, u32 patches) {
  const Weight own = Weight::at(weight);
  const u32 phase = part % kPhases, tap = own.tap, out = own.filter;
  const u32 in = out / kOut * kIn + own.channel;
  Sum sum = 0;
  CKTUNE_NO_UNROLL
  for (u32 patch = part / kPhases; patch < patches && !is_nan(sum); patch += workers) {
    const Place place(0, patch);
    CKTUNE_NO_UNROLL
    for (u32 line = 0; line < kLinesHigh * kLinesWide && !is_nan(sum); ++line) {
      const u32 down =
          (place.down * kLinesHigh + line / kLinesWide) * kFootprintH + phase / kFootprintW;
      const u32 across =
          (place.across * kLinesWide + line % kLinesWide) * kFootprintW + phase % kFootprintW;
      if (down >= kOutHeight || across >= kOutWidth) continue;
      const int row = input_of(down, tap / kFilterW, kStrideH, kDilationH, kPadH);
      const int column = input_of(across, tap % kFilterW, kStrideW, kDilationW, kPadW);
      const bool inside = u32(row) < kInHeight && u32(column) < kInWidth;
      const Sum input = inside ? load_input(x, place.image, row, column, in) : 0;
      sum += input * load_widened(dy + output_index(place.image, down * kOutWidth + across, out));
    }
  }
  return sum;
}

}  // namespace patch
