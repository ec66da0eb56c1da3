// A depthwise convolution on the CPU. As a matrix product it would have one column, so here a
// vector holds neighbouring channels instead. A block takes kColumns of them.
//
// cktune/kernels/cpu_depthwise.py defines the constants ahead of this file.
#include "common/reflection.h"
#include "common/relayout.h"
#include "cpu/output.h"

namespace cpu {

constexpr int kVectors = kColumns / kLanes;
constexpr bool kBackwardWeight = !kARowMajor, kSkipsPadding = kARowMajor && kBRowMajor;

struct alignas(64) Scratch {
  float by_tap[kMostTaps][kColumns];  // The weights, or in bwd_weight their gradients.
  Tap taps[kMostTaps];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

// One block's channels of a tensor that has channels last.
struct Channels {
  const Element* data;
  i64 ld;
  int count;

  CKTUNE_INLINE void load_pixel(Vector (&values)[kVectors], u32 pixel) const {
    CKTUNE_UNROLL
    for (int v = 0; v < kVectors; ++v)
      values[v] = load_first(data + pixel * ld + v * kLanes, count - v * kLanes);
  }

  // Calls visit(tap's number, pixel) for a window. Padding is zeros, but is no term in bwd_data.
  template <class Visit>
  CKTUNE_INLINE void for_each_tap(const Window& window, const Tap* taps, int tap_count, u32 row,
                                  Visit visit) const {
    const Position position = window.position(row);
    for (int tap = 0; tap < tap_count; ++tap) {
      Vector values[kVectors] = {};
      if (window.inside(position, taps[tap])) {
        load_pixel(values, position.flat + taps[tap].flat);
      } else if (kSkipsPadding) {
        continue;
      }
      visit(tap, values);
    }
  }
};

// `a`, `b` and `c` are the implicit product's operands, and `rows` the positions of the window.
CKTUNE_KERNEL depthwise(const Element* a, const Element* b, i64 rows, i64 channels, i64 filter_taps,
                        Output c, Window all) {
  Scratch& scratch = *static_cast<Scratch*>(host::this_block.shared);
  const i64 column_tiles = ceil_div<i64>(channels, kColumns);
  const i64 row_tiles = kBackwardWeight ? 1 : ceil_div<i64>(rows, kRows);
  const i64 first = host::this_block.index % column_tiles * kColumns;
  const i64 row_tile = host::this_block.index / column_tiles % row_tiles;
  const i64 phase = host::this_block.index / column_tiles / row_tiles;
  const int count = smaller<i64>(kColumns, channels - first);

  const Window window = all.of_batch(phase * channels);
  const int taps = window.depth(filter_taps);
  for (int tap = 0; tap < taps; ++tap) scratch.taps[tap] = window.tap(tap);
  __builtin_memset(scratch.by_tap, 0, taps * sizeof scratch.by_tap[0]);

  if constexpr (kBackwardWeight) {
    const Channels dy{a + first, channels, count}, x{b + first, channels, count};
    for (i64 row = 0; row < rows; ++row) {
      Vector gradient[kVectors];
      dy.load_pixel(gradient, row);
      x.for_each_tap(window, scratch.taps, taps, row, [&](int tap, const Vector* values) {
        CKTUNE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* sums = &scratch.by_tap[tap][v * kLanes];
          store(sums, load(sums) + gradient[v] * values[v]);
        }
      });
    }
    for (int i = 0; i < count * taps; ++i) {
      const Vector sum{scratch.by_tap[i % taps][i / taps]};
      store_first(c.data + first * taps + i, sum, 1);
    }
  } else {
    for (int channel = 0; channel < count; ++channel) {
      for (int tap = 0; tap < taps; ++tap) {
        const Element weight[kLanes] = {
            b[(first + channel) * filter_taps + scratch.taps[tap].index]};
        scratch.by_tap[tap][channel] = load(weight)[0];
      }
    }
    const Channels input{a + first, channels, count};
    for (i64 row = row_tile * kRows; row < smaller(rows, (row_tile + 1) * kRows); ++row) {
      Vector sums[kVectors] = {};
      input.for_each_tap(window, scratch.taps, taps, row, [&](int tap, const Vector* values) {
        CKTUNE_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[v] += load(&scratch.by_tap[tap][v * kLanes]) * values[v];
      });
      float finished[kColumns];
      CKTUNE_UNROLL
      for (int v = 0; v < kVectors; ++v) store(finished + v * kLanes, sums[v]);
      c.finish(window, 0, row, first, count, [&](i64 column) { return load(finished + column); });
    }
  }
}
CKTUNE_EXPORT(depthwise)

CKTUNE_DATA reflect::Instance cktune_instance =
    reflect::Instance("cpu_depthwise")
        .with("dtype", reflect::type_name<Element>())
        .with_layout(kARowMajor, kBRowMajor)
        .with("pipeline", "depthwise")
        .with("tile", reflect::Shape{kRows, kColumns, 1});

}  // namespace cpu
