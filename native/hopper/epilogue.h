// The three ways from accumulators to C: straight from registers, through shared memory and TMA,
// and through a sum over the blocks of a split-K cluster.
#pragma once
#include "hopper/instructions.h"

namespace hopper {

// A thread's accumulators come in groups of four: element i of a group lies at
// (row + 8 * (i / 2), column + i % 2). A band is the 64 rows of one wgmma.
constexpr int kBandGroups = kColumns / 8;
constexpr int kGroups = kBands * kBandGroups;
using Accumulators = float[kBands][4 * kBandGroups];

// C as the kernel sees it: with swapped operands its rows are the problem's columns.
struct Output {
  Element* data;
  i64 ld, batch_stride;
  int rows, columns;
  float alpha, beta;  // C is not read when beta is zero, so it may hold NaN.
};

// Where a warp's accumulators lie in C: 16 rows of each band.
struct WarpOrigin {
  int batch, row, column;
};

// C from one thread's first accumulator on. Offsets from there are constants, which keeps the
// addresses of a whole tile out of the registers that the accumulators need.
struct ThreadOutput {
  Element* first;
  i64 ld;
  int rows, columns;

  CKTUNE_INLINE ThreadOutput(const Output& c, WarpOrigin origin) : ld(c.ld) {
    const int row = origin.row + threadIdx.x % 32 / 4, column = origin.column + threadIdx.x % 4 * 2;
    first = c.data + origin.batch * c.batch_stride + offset(row, column);
    rows = c.rows - row, columns = c.columns - column;
  }

  CKTUNE_INLINE i64 offset(int row, int column) const {
    return kSwapped ? column * ld + row : row * ld + column;
  }

  CKTUNE_INLINE void add_old(float* four, float beta, int band, int group) const {
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = 64 * band + 8 * (i / 2), column = 8 * group + i % 2;
      if (row < rows && column < columns) four[i] += beta * widen(first[offset(row, column)]);
    }
  }

  CKTUNE_INLINE void store(float* four, float beta, int band, int group) const {
    if (beta != 0) add_old(four, beta, band, group);
    CKTUNE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = 64 * band + 8 * half, column = 8 * group;
      if (row >= rows || column >= columns) continue;
      const u32 pair = round_pair<Element>(four[2 * half], four[2 * half + 1]);
      Element* to = first + offset(row, column);
      if (!kSwapped && ld % 2 == 0 && column + 1 < columns) {
        *reinterpret_cast<u32*>(to) = pair;
      } else {
        to->bits = u16(pair);
        if (column + 1 < columns) to[offset(0, 1)].bits = u16(pair >> 16);
      }
    }
  }
};

// Bands are innermost: they share column addresses, which would spill if kept for a whole band.
template <class Visit>
CKTUNE_INLINE void for_each_group(Accumulators& sums, Visit visit) {
  CKTUNE_UNROLL
  for (int group = 0; group < kBandGroups; ++group) {
    CKTUNE_UNROLL
    for (int band = 0; band < kBands; ++band) visit(&sums[band][4 * group], band, group);
  }
}

CKTUNE_INLINE void scale(Accumulators& sums, float alpha) {
  for_each_group(sums, [&](float* four, int, int) {
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) four[i] *= alpha;
  });
}

CKTUNE_INLINE void store_direct(Accumulators& sums, const Output& c, WarpOrigin origin) {
  const ThreadOutput mine(c, origin);
  for_each_group(sums,
                 [&](float* four, int band, int group) { mine.store(four, c.beta, band, group); });
}

// Each warp has a ring of buffers and issues its own TMA stores, so no warp waits for another.
// A box is the warp's 16 rows by kStoreColumns.
struct StagedStore {
  static constexpr int kBufferBytes = 16 * kStoreColumns * sizeof(Element);
  static constexpr int kLineBytes = (kSwapped ? 16 : kStoreColumns) * sizeof(Element);
  static constexpr int kWarpBytes = kStoreBuffers * kBufferBytes;

  const TensorMap& map;
  u32 buffers;
  Barrier old_landed;
  u32 next = 0, old_phase = 0;

  CKTUNE_INLINE static bool leader() { return threadIdx.x % 32 == 0; }

  // The swizzled line that this lane names for the 16 x 16 elements from `column` on.
  CKTUNE_INLINE static u32 lane_offset(int column) {
    const u32 lane = threadIdx.x % 32;
    const u32 offset = kSwapped
                           ? (column + lane / 16 * 8 + lane % 8) * kLineBytes + lane / 8 % 2 * 16
                           : lane % 16 * kLineBytes + column * 2 + lane / 16 * 16;
    return offset ^ (offset / 128 % (kLineBytes / 16) * 16);
  }

  // The last box overlaps the one before, so that one tensor map serves a tile of any width.
  // Calls visit(the box's accumulators, its place in C, how many of its columns are repeats).
  template <class Visit>
  CKTUNE_INLINE static void for_each_box(Accumulators& sums, WarpOrigin origin, Visit visit) {
    CKTUNE_UNROLL
    for (int band = 0; band < kBands; ++band) {
      CKTUNE_UNROLL
      for (int start = 0; start < kColumns; start += kStoreColumns) {
        const int first = smaller(start, kColumns - kStoreColumns);
        const int row = origin.row + 64 * band, column = origin.column + first;
        const Coordinates at{kSwapped ? row : column, kSwapped ? column : row, origin.batch};
        visit(&sums[band][first / 2], at, start - first);
      }
    }
  }

  CKTUNE_INLINE void add_old(Accumulators& sums, float beta, WarpOrigin origin) {
    drain();
    for_each_box(sums, origin, [&](float* box, Coordinates at, int repeats) {
      if (leader()) {
        old_landed.arrive_and_expect(kBufferBytes);
        tma_load(buffers, map, at, old_landed);
      }
      old_landed.wait(old_phase);
      old_phase ^= 1;
      CKTUNE_UNROLL
      for (int column = 0; column < kStoreColumns; column += 16) {
        u32 pairs[4];
        load_four_matrices<kSwapped>(pairs, buffers + lane_offset(column));
        CKTUNE_UNROLL
        for (int i = 0; i < 8; ++i) {
          const Element old{u16(pairs[i / 2] >> i % 2 * 16)};
          if (column + i / 4 * 8 >= repeats) box[column / 2 + i] += beta * widen(old);
        }
      }
      fence_for_tma();
      __syncwarp();
    });
  }

  CKTUNE_INLINE void store(Accumulators& sums, const Output& c, WarpOrigin origin) {
    if (c.beta != 0) add_old(sums, c.beta, origin);
    for_each_box(sums, origin, [&](const float* box, Coordinates at, int) {
      const u32 buffer = buffers + next * kBufferBytes;
      next = next + 1 == kStoreBuffers ? 0 : next + 1;
      if (leader()) tma_store_wait<kStoreBuffers - 1>();
      __syncwarp();
      CKTUNE_UNROLL
      for (int column = 0; column < kStoreColumns; column += 16) {
        const float* v = box + column / 2;
        store_four_matrices<kSwapped>(buffer + lane_offset(column), round_pair<Element>(v[0], v[1]),
                                      round_pair<Element>(v[2], v[3]),
                                      round_pair<Element>(v[4], v[5]),
                                      round_pair<Element>(v[6], v[7]));
      }
      fence_for_tma();
      __syncwarp();
      if (leader()) tma_store(map, at, buffer);
    });
  }

  // Shared memory must outlive the stores that read it.
  CKTUNE_INLINE void drain() const {
    if (leader()) tma_store_wait<0>();
  }
};

// Each block of a split-K cluster owns a run of the groups. Every thread sends each of its groups
// to the same thread of the owner, which adds them in the order of K: the sum is reproducible,
// stays in fp32, and needs neither a workspace nor a second launch.
struct ClusterSum {
  static constexpr int kRun = (kGroups + kSplitK - 1) / kSplitK;
  static constexpr int kGroupBytes = 128 * kConsumers * 16;
  static constexpr int kBytes = kSplitK * kRun * kGroupBytes;

  u32 partials;
  Barrier landed;
  int slice;        // This block's part of K.
  int first_rank;   // The rank of the block that has this tile's first part,
  int rank_stride;  // and the step from there to each next one.

  CKTUNE_INLINE int owned() const { return max(0, min(kRun, kGroups - slice * kRun)); }
  CKTUNE_INLINE u32 incoming_bytes() const { return owned() * (kSplitK - 1) * kGroupBytes; }

  CKTUNE_INLINE u32 slot(int from, int place) const {
    return partials + (from * kRun + place) * kGroupBytes + threadIdx.x * 16;
  }

  CKTUNE_INLINE void store(Accumulators& sums, const Output& c, WarpOrigin origin) const {
    for_each_group(sums, [&](float* four, int band, int group) {
      const int index = band * kBandGroups + group, owner = index / kRun;
      if (owner == slice) {
        store_shared(slot(slice, index % kRun), four);
      } else {
        send_to_block(first_rank + owner * rank_stride, slot(slice, index % kRun), four, landed);
      }
    });
    const ThreadOutput mine(c, origin);
    landed.wait_for_cluster(0);
#pragma unroll 2
    for (int place = 0; place < owned(); ++place) {
      float parts[kSplitK][4], total[4] = {};
      CKTUNE_UNROLL
      for (int from = 0; from < kSplitK; ++from) load_shared(parts[from], slot(from, place));
      CKTUNE_UNROLL
      for (int i = 0; i < 4; ++i) {
        CKTUNE_UNROLL
        for (int from = 0; from < kSplitK; ++from) total[i] += parts[from][i];
        total[i] *= c.alpha;
      }
      const int index = slice * kRun + place;
      mine.store(total, c.beta, index / kBandGroups, index % kBandGroups);
    }
  }
};

}  // namespace hopper
