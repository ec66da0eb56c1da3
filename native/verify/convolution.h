// The fp64 reference of a convolution, straight from its definition. It knows nothing of implicit
// matrices or phases.
#pragma once
#include "verify/expected.h"

namespace verify {

// Always three axes. A tensor's element (first, channel, pixel) is at the sum of those times steps.
struct Convolution {
  struct Axis {
    i64 input, output, filter, stride, dilation, pad;
  } axes[3];
  struct Steps {
    i64 first, channel, pixel;
  } x, w, y;
  i64 n, g, c, k;
};

// Up to kRun channels of one pixel or tap of the result, which share a factor of every term.
struct Run {
  static constexpr int kRun = 8;

  int count;
  double sums[kRun] = {};
  float sizes[kRun] = {};

  CKTUNE_INLINE void add(A shared, const B* own, i64 step) {
    const float left = decode(shared);
    CKTUNE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float right = decode(own[smaller(i, count - 1) * step]);
      sums[i] += double{left} * right, sizes[i] += magnitude(left) * magnitude(right);
    }
  }
};

// Calls visit(output pixel, tap, input pixel) for each term that one pixel or tap takes part in.
// That of the result is `fixed`, and the loops run over the taps, or for bwd_weight the outputs.
// The input pixel is -1 in the padding of x, whose zeros make a NaN of any factor that is not
// finite.
template <class Visit>
CKTUNE_INLINE void for_each_term(const Convolution& p, i64 fixed, Visit visit) {
  const Convolution::Axis &d = p.axes[0], &h = p.axes[1], &w = p.axes[2];
  const auto result = [](const Convolution::Axis& axis) {
    return kDirection == 0 ? axis.output : kDirection == 1 ? axis.input : axis.filter;
  };
  const auto along = [](const Convolution::Axis& axis, int own, auto inner) {
    CKTUNE_NO_UNROLL
    for (int free = 0; free < (kDirection == 2 ? axis.output : axis.filter); ++free) {
      const int tap = kDirection == 2 ? own : free, shift = tap * axis.dilation - axis.pad;
      const int output = kDirection == 0   ? own
                         : kDirection == 1 ? (own - shift) / int(axis.stride)
                                           : free;
      const i64 input = output * axis.stride + shift;
      if (kDirection != 1 || (input == own && output >= 0 && output < axis.output))
        inner(output, tap, input < axis.input ? input : -1);
    }
  };
  along(d, fixed / result(w) / result(h), [&](i64 od, i64 td, i64 id) {
    along(h, fixed / result(w) % result(h), [&](i64 oh, i64 th, i64 ih) {
      along(w, fixed % result(w), [&](i64 ow, i64 tw, i64 iw) {
        const bool padding = id < 0 || ih < 0 || iw < 0;
        visit((od * h.output + oh) * w.output + ow, (td * h.filter + th) * w.filter + tw,
              padding ? -1 : (id * h.input + ih) * w.input + iw);
      });
    });
  });
}

// `expected` lies as C does. `pixels` are those of one channel of C.
CKTUNE_KERNEL convolve(const A* a, const B* b, Expected* expected, Convolution p, i64 pixels,
                       Bound bound) {
  const i64 channels = kDirection == 0 ? p.k : p.c, runs = ceil_div<i64>(channels, Run::kRun);
  const Share share((kDirection == 2 ? p.k : p.n) * pixels * p.g * runs);
  for (i64 item = share.begin; item < share.end; item += share.step) {
    const i64 first = item % runs * Run::kRun, g = item / runs % p.g;
    const i64 pixel = item / runs / p.g % pixels, outer = item / runs / p.g / pixels;
    const auto x = [&](i64 n, i64 c, i64 at) {
      return n * p.x.first + (g * p.c + c) * p.x.channel + at * p.x.pixel;
    };
    const auto w = [&](i64 k, i64 c, i64 at) {
      return (g * p.k + k) * p.w.first + c * p.w.channel + at * p.w.pixel;
    };
    const auto y = [&](i64 n, i64 k, i64 at) {
      return n * p.y.first + (g * p.k + k) * p.y.channel + at * p.y.pixel;
    };
    Run run{int(smaller<i64>(Run::kRun, channels - first))};
    for (i64 n = 0; n < (kDirection == 2 ? p.n : 1); ++n) {
      for_each_term(p, pixel, [&](i64 output, i64 tap, i64 input) {
        const B zero{};
        for (i64 c = 0; c < p.c && kDirection == 0; ++c)
          run.add(input < 0 ? A{} : a[x(outer, c, input)], b + w(first, c, tap), p.w.first);
        for (i64 k = 0; k < p.k && kDirection == 1; ++k)
          run.add(a[y(outer, k, output)], b + w(k, first, tap), p.w.channel);
        if (kDirection == 2 && input < 0) run.add(a[y(n, outer, output)], &zero, 0);
        if (kDirection == 2 && input >= 0)
          run.add(a[y(n, outer, output)], b + x(n, first, input), p.x.channel);
      });
    }
    CKTUNE_UNROLL
    for (int i = 0; i < Run::kRun; ++i) {
      if (i >= run.count) continue;
      const i64 at = kDirection == 0   ? y(outer, first + i, pixel)
                     : kDirection == 1 ? x(outer, first + i, pixel)
                                       : w(outer, first + i, pixel);
      expected[at] = bound.around(run.sums[i], run.sizes[i]);
    }
  }
}
CKTUNE_EXPORT(convolve)

}  // namespace verify
