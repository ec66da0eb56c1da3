// Storing C, from registers or through shared memory.
#pragma once
#include "hopper/fused_epilogue.h"

namespace hopper {

// An element of C, which the emulator checks. Even an empty function would change ptxas's code.
#if defined(CKTUNE_EMULATOR)
template <class T>
T& checked(T& element) {
  emulator::check_global(&element, sizeof(T), sizeof(T));
  return element;
}
#define CKTUNE_CHECKED(element) checked(element)
#else
#define CKTUNE_CHECKED(element) element
#endif

// Only an 8-bit C has a scale.
template <class Result, class Sum>
CKTUNE_INLINE ResultPair<Result> rounded(Sum low, Sum high, Sum scale = 1) {
  if constexpr (sizeof(Result) == 2) {
    return bit_cast<ResultPair<Result>>(round_pair<Result>(low, high));
  } else if constexpr (sizeof(Result) == 1) {
    return bit_cast<ResultPair<Result>>(round_float8_pair<Result>(low * scale, high * scale));
  } else {
    ResultPair<Result> pair;
    narrow(pair.at[0], low);
    narrow(pair.at[1], high);
    return pair;
  }
}

// C from one thread's first accumulator on. Offsets from there are constants, which keeps the
// addresses of a whole tile out of the registers that the accumulators need.
template <class Config>
struct DirectStore {
  using Sum = typename Config::Sum;
  using Result = typename Config::Result;
  using Pair = ResultPair<Result>;

  Result* first;
  i64 ld;
  int rows, columns;
  Sum beta, scale;
  bool pairs;
  FusedEpilogue<Config> fused;

  CKTUNE_INLINE DirectStore(const Output<Config>& c, const Extent& extent, WarpOrigin origin)
      : ld(c.ld), beta(c.beta), scale(c.result_scale()), fused(c, extent, origin) {
    const int row = origin.row + lane() / 4, column = origin.column + lane() % 4 * 2;
    first = c.data + origin.batch * c.batch_stride + offset(row, column);
    rows = extent.rows - row;
    columns = extent.columns - column;
    pairs = !Config::kSwapped && (reinterpret_cast<u64>(c.data) / sizeof(Result) | ld) % 2 == 0;
  }

  CKTUNE_INLINE i64 offset(int row, int column) const {
    return Config::kSwapped ? column * ld + row : row * ld + column;
  }

  CKTUNE_INLINE void add_old(Sum* four, int mma, int group) const {
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = 64 * mma + 8 * (i / 2), column = 8 * group + i % 2;
      if (row < rows && column < columns)
        four[i] += beta * widen(CKTUNE_CHECKED(first[offset(row, column)]));
    }
  }

  // Finished sums have had beta and the formula already.
  template <bool kFinished = false>
  CKTUNE_INLINE void store(Sum* four, int mma, int group) const {
    if constexpr (!kFinished) {
      if (beta != 0) add_old(four, mma, group);
      CKTUNE_UNROLL
      for (int i = 0; i < 4; ++i) four[i] = fused(four[i], mma, 8 * group, i);
    }
    CKTUNE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = 64 * mma + 8 * half, column = 8 * group;
      if (row >= rows || column >= columns) continue;
      const Pair pair = rounded<Result>(four[2 * half], four[2 * half + 1], scale);
      Result* to = first + offset(row, column);
      if (pairs && column + 1 < columns) {
        CKTUNE_CHECKED(*reinterpret_cast<Pair*>(to)) = pair;
      } else {
        CKTUNE_CHECKED(*to) = pair.at[0];
        if (column + 1 < columns) CKTUNE_CHECKED(to[offset(0, 1)]) = pair.at[1];
      }
    }
  }

  CKTUNE_INLINE void store(Accumulators<Config>& sums) const {
    if constexpr (kFused) {  // No load can pass a store, so each group would wait for its own.
      if (beta != 0)
        for_each_group(sums, [&](Sum* four, int mma, int group) { add_old(four, mma, group); });
      fused.apply(sums);
    }
    for_each_group(sums, [&](Sum* four, int mma, int group) { store<kFused>(four, mma, group); });
  }
};

// Each warp has a ring of buffers and issues its own TMA stores, so no warp waits for another.
// A box is the warp's 16 rows by kStoreColumns. Where C does not suit TMA, the warp copies the box
// itself, which still writes whole runs of a line.
template <class Config>
struct StagedStore {
  using Sum = typename Config::Sum;
  using Result = typename Config::Result;
  using Pair = ResultPair<Result>;

  static constexpr int kBufferBytes = 16 * Config::kStoreColumns * sizeof(Result);
  static constexpr int kLine = Config::kSwapped ? 16 : Config::kStoreColumns;
  static constexpr int kLineBytes = kLine * sizeof(Result);
  static constexpr int kWarpBytes = Config::kStoreBuffers * kBufferBytes;
  static constexpr int kBoxesPerMma = ceil_div(Config::kWgmmaN, Config::kStoreColumns);
  // With an 8-bit C, storing at once would make the largest tiles spill.
  static constexpr bool kAtOnce =
      (Config::kScaleProducts || (Config::kFloat8 && !Config::kBlockScaled)) &&
      sizeof(Result) > 1 && Config::kStoreBuffers == Config::kMmasM* kBoxesPerMma;

  const Output<Config>& c;
  const Extent& extent;
  const TensorMap& map;
  u32 buffers;
  Barrier old_landed;
  u32 next = 0, old_phase = 0;
  u32 first_matrix = Config::kFloat8 ? kept_in_register(swizzled_matrix_offset(0)) : 0;

  // True in the same lane every time, since a lane can wait only for its own stores.
  CKTUNE_INLINE static bool issues_stores() { return kAtOnce ? elect_one() : lane() == 0; }

  CKTUNE_INLINE static u32 swizzled(u32 offset) {
    return offset ^ (offset / 128 % (kLineBytes / 16) * 16);
  }

  CKTUNE_INLINE static u32 offset(u32 row, u32 column) {
    return swizzled((Config::kSwapped ? column * kLine + row : row * kLine + column) *
                    sizeof(Result));
  }

  // The line that this lane names to stmatrix, for the 16 x 16 elements from `column` on.
  CKTUNE_INLINE static u32 swizzled_matrix_offset(int column) {
    return Config::kSwapped ? offset(lane() / 8 % 2 * 8, column + lane() / 16 * 8 + lane() % 8)
                            : offset(lane() % 16, column + lane() / 16 * 8);
  }

  CKTUNE_INLINE u32 matrix_offset(int column) const {
    if constexpr (!Config::kFloat8) return swizzled_matrix_offset(column);
    return first_matrix ^ column * (Config::kSwapped ? kLineBytes : sizeof(Result));
  }

  // Where the thread's accumulator i of those 16 x 16 goes.
  CKTUNE_INLINE static u32 sum_offset(int column, int i) {
    return offset(lane() / 4 + i / 2 % 2 * 8, column + i / 4 * 8 + lane() % 4 * 2 + i % 2);
  }

  // The last box overlaps the one before, so that one tensor map serves a tile of any width.
  // Calls visit(the box's accumulators, its place in C, how many of its columns are repeats, its
  // wgmma, its first column).
  template <class Visit>
  CKTUNE_INLINE static void for_each_box(Accumulators<Config>& sums, WarpOrigin origin,
                                         Visit visit) {
    CKTUNE_UNROLL
    for (int mma = 0; mma < Config::kMmasM; ++mma) {
      CKTUNE_UNROLL
      for (int start = 0; start < Config::kWgmmaN; start += Config::kStoreColumns) {
        const int first = smaller(start, Config::kWgmmaN - Config::kStoreColumns);
        const int row = origin.row + 64 * mma, column = origin.column + first;
        const Coordinates at{Config::kSwapped ? row : column, Config::kSwapped ? column : row,
                             origin.batch};
        visit(&sums[mma][first / 2], at, start - first, mma, first);
      }
    }
  }

  CKTUNE_INLINE bool suits_tma(Coordinates at) const { return at.inner + kLine <= c.tma_limit; }

  // Calls visit(an element of C, its offset in the buffer) for this lane's part of a box.
  template <class Visit>
  CKTUNE_INLINE void for_each_element(Coordinates at, Visit visit) const {
    constexpr int kAcross = smaller(kLine, 32);
    const int length = (Config::kSwapped ? extent.rows : extent.columns) - at.inner;
    const int lines = (Config::kSwapped ? extent.columns : extent.rows) - at.outer;
    int line = lane() / kAcross;
    Result* element = c.data + at.batch * c.batch_stride + (at.outer + line) * c.ld + at.inner;
    CKTUNE_NO_UNROLL
    for (; line < smaller(lines, kBufferBytes / kLineBytes); line += 32 / kAcross) {
      CKTUNE_UNROLL
      for (int run = 0; run < kLine; run += kAcross) {
        const int place = run + lane() % kAcross;
        if (place < length)
          visit(CKTUNE_CHECKED(element[place]), swizzled((line * kLine + place) * sizeof(Result)));
      }
      element += 32 / kAcross * c.ld;
    }
    __syncwarp();
  }

  // For pixels that lie apart in C. The warp copies them itself, 16 bytes to a lane.
  CKTUNE_INLINE void scatter(const Window& window, Coordinates at, u32 buffer) const {
    constexpr int kAcross = kLineBytes / 16;
    const int pixels = Config::kSwapped ? extent.columns : extent.rows;
    const int channels = Config::kSwapped ? extent.rows : extent.columns;
    const int channel = at.inner + lane() % kAcross * (16 / sizeof(Result));
    Result* first = c.data + window.group(at.batch) * c.batch_stride + channel;
    CKTUNE_UNROLL
    for (int pass = 0; pass < kBufferBytes / kGroupBytesPerWarp; ++pass) {
      const int pixel = at.outer + (32 * pass + lane()) / kAcross;
      const i64 line = window.line<true>(pixel);
      const auto vector = load_element<Words<16>>(buffer + swizzled((32 * pass + lane()) * 16));
      if (pixel < pixels && channel < channels && line >= 0)
        store_global(first + line * c.ld, vector);
    }
    __syncwarp();
  }

  CKTUNE_INLINE void add_old(Accumulators<Config>& sums, WarpOrigin origin) {
    drain();
    __syncwarp();
    for_each_box(sums, origin, [&](Sum* box, Coordinates at, int repeats, int, int) {
      if (suits_tma(at)) {
        if (lane() == 0) {
          old_landed.arrive_and_expect(kBufferBytes);
          tma_load(buffers, map, at, old_landed);
        }
        old_landed.wait(old_phase);
        old_phase ^= 1;
      } else {
        for_each_element(at, [&](Result old, u32 offset) { store_element(buffers + offset, old); });
      }
      CKTUNE_UNROLL
      for (int column = 0; column < Config::kStoreColumns; column += 16) {
        Pair old[4];
        if constexpr (sizeof(Result) == 2) {
          load_four_matrices<Config::kSwapped>(old, buffers + matrix_offset(column));
        } else {
          CKTUNE_UNROLL
          for (int i = 0; i < 8; ++i) {
            old[i / 2].at[i % 2] = load_element<Result>(buffers + sum_offset(column, i));
          }
        }
        CKTUNE_UNROLL
        for (int i = 0; i < 8; ++i) {
          if (column + i / 4 * 8 >= repeats) {
            box[column / 2 + i] += c.beta * widen(old[i / 2].at[i % 2]);
          }
        }
      }
      fence_for_tma();
      __syncwarp();
    });
  }

  CKTUNE_INLINE void write_box(const Sum* box, u32 buffer, Sum scale) const {
    CKTUNE_UNROLL
    for (int column = 0; column < Config::kStoreColumns; column += 16) {
      const Sum* v = box + column / 2;
      const Pair pairs[4] = {rounded<Result>(v[0], v[1], scale), rounded<Result>(v[2], v[3], scale),
                             rounded<Result>(v[4], v[5], scale),
                             rounded<Result>(v[6], v[7], scale)};
      if constexpr (sizeof(Result) == 2) {
        store_four_matrices<Config::kSwapped>(buffer + matrix_offset(column), pairs);
      } else if constexpr (sizeof(Result) == 1 && !Config::kSwapped) {
        CKTUNE_UNROLL
        for (int i = 0; i < 4; ++i) store_element(buffer + sum_offset(column, 2 * i), pairs[i]);
      } else {
        CKTUNE_UNROLL
        for (int i = 0; i < 8; ++i) {
          store_element(buffer + sum_offset(column, i), pairs[i / 2].at[i % 2]);
        }
      }
    }
  }

  // Every box has its own buffer, so one wait and one fence serve them all.
  CKTUNE_INLINE void store_at_once(Accumulators<Config>& sums, WarpOrigin origin) const {
    const FusedEpilogue<Config> fused(c, extent, origin);
    const Sum scale = c.result_scale();
    const auto buffer_of = [&](int mma, int first) {
      return buffers + (mma * kBoxesPerMma + ceil_div(first, Config::kStoreColumns)) * kBufferBytes;
    };
    drain();
    __syncwarp();
    bool all_suit_tma = true;
    for_each_box(sums, origin, [&](Sum* box, Coordinates at, int repeats, int mma, int first) {
      fused.apply(box + repeats / 2, mma, first + repeats, (Config::kStoreColumns - repeats) / 8);
      write_box(box, buffer_of(mma, first), scale);
      all_suit_tma &= suits_tma(at);
    });
    fence_for_tma();
    __syncwarp();
    if (!all_suit_tma) {
      for_each_box(sums, origin, [&](Sum*, Coordinates at, int, int mma, int first) {
        const u32 buffer = buffer_of(mma, first);
        for_each_element(at, [&](Result& to, u32 at) { to = load_element<Result>(buffer + at); });
      });
    } else if (issues_stores()) {
      for_each_box(sums, origin, [&](Sum*, Coordinates at, int, int mma, int first) {
        tma_store(map, at, buffer_of(mma, first));
      });
      tma_store_commit();
    }
  }

  CKTUNE_INLINE void store(Accumulators<Config>& sums, WarpOrigin origin) {
    // A convolution has no beta, and needs the registers that it would take.
    if (!kConvolution && c.beta != 0) add_old(sums, origin);
    if constexpr (kAtOnce) return store_at_once(sums, origin);
    const FusedEpilogue<Config> fused(c, extent, origin);
    const Window window = extent.window(origin.batch);
    const Sum scale = c.result_scale();
    for_each_box(sums, origin, [&](Sum* box, Coordinates at, int repeats, int mma, int first) {
      fused.apply(box + repeats / 2, mma, first + repeats, (Config::kStoreColumns - repeats) / 8);
      const u32 buffer = buffers + next * kBufferBytes;
      next = next + 1 == Config::kStoreBuffers ? 0 : next + 1;
      if (lane() == 0) tma_store_wait<Config::kStoreBuffers - 1>();
      __syncwarp();
      write_box(box, buffer, scale);
      fence_for_tma();
      __syncwarp();
      if constexpr (kScatters<Config>) {
        scatter(window, at, buffer);
      } else if (!suits_tma(at)) {
        for_each_element(at, [&](Result& to, u32 at) { to = load_element<Result>(buffer + at); });
      } else if (lane() == 0) {
        tma_store(map, at, buffer);
      }
      if (lane() == 0) tma_store_commit();  // Even an empty group keeps the count of buffers right.
    });
  }

  // Shared memory must outlive the stores that read it.
  CKTUNE_INLINE void drain() const {
    if (issues_stores()) tma_store_wait<0>();
  }
};

}  // namespace hopper
