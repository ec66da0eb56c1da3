// The fused epilogue: a formula of each finished sum and the D tensors' elements at its place.
#pragma once
#include "hopper/output.h"

namespace hopper {

#if defined(CKTUNE_FUSED)

constexpr bool kFused = true;

// For one thread's accumulators. As in DirectStore, places are constant offsets from the first
// one's: the addresses of a whole tile would not fit in the registers.
template <class Config>
struct FusedEpilogue {
  using Sum = typename Config::Sum;

  // How many groups' loads are in flight together. The fullest tiles have few registers to spare.
  static constexpr bool kFewFreeRegisters =
      4 * Config::kGroups > (Config::kConsumers == 3 ? 64 : 176);
  static constexpr bool kOneVector = kTensorCount == 1 && Fusion::spread(0) != Fusion::kFull;
  static constexpr int kRun = kFewFreeRegisters && !kOneVector ? 4 : 8;

  using Pair = ResultPair<Stored>;
  using Packed = Words<sizeof(Pair)>;  // As a Pair, each 16-bit half would take a register.

  Fusion first;
  int rows, columns;  // Of C, from the first accumulator on.

  CKTUNE_INLINE FusedEpilogue(const Output<Config>& c, const Extent& extent, WarpOrigin origin) {
    const int row = origin.row + lane() / 4, column = origin.column + lane() % 4 * 2;
    first = c.fusion.from(origin.batch, Config::kSwapped ? column : row,
                          Config::kSwapped ? row : column);
    rows = extent.rows - row;
    columns = extent.columns - column;
  }

  CKTUNE_INLINE static constexpr bool is_full(int tensor) {
    return Fusion::spread(tensor) == Fusion::kFull;
  }
  CKTUNE_INLINE static constexpr bool varies_by_row(int tensor) {
    return Fusion::spread(tensor) != (Config::kSwapped ? Fusion::kColumn : Fusion::kRow);
  }
  CKTUNE_INLINE static constexpr bool varies_by_column(int tensor) {
    return Fusion::spread(tensor) != (Config::kSwapped ? Fusion::kRow : Fusion::kColumn);
  }
  // Whether the elements of neighbouring columns are neighbours in memory.
  CKTUNE_INLINE static constexpr bool has_pairs(int tensor) {
    return is_full(tensor) ? !Config::kSwapped : varies_by_column(tensor);
  }

  CKTUNE_INLINE static const Stored* place(const Fusion& from, int tensor, int row, int column) {
    return from.place(tensor, Config::kSwapped ? column : row, Config::kSwapped ? row : column);
  }

  // Before the main loop, so that the epilogue does not wait for memory. L1 holds only the vectors.
  CKTUNE_INLINE static void prefetch(const Output<Config>& c, const Extent& extent,
                                     WarpOrigin origin) {
    constexpr int kLine = 128 / sizeof(Stored), kLines = 16 * Config::kMmasM;
    const Fusion batch = c.fusion.from(origin.batch, 0, 0);
    CKTUNE_UNROLL
    for (int tensor = 0; tensor < kTensorCount; ++tensor) {
      const auto nearest = [&](int row, int column) {
        return global_place<Stored>(place(batch, tensor, smaller(origin.row + row, extent.rows - 1),
                                          smaller(origin.column + column, extent.columns - 1)));
      };
      if (!is_full(tensor)) {
        prefetch_line(nearest(lane() / 16 % Config::kMmasM * 64 + lane() % 16,
                              lane() * Config::kWgmmaN / 31));
        continue;
      }
      CKTUNE_NO_UNROLL
      for (int i = lane(); i < (Config::kSwapped ? Config::kMmasM * Config::kWgmmaN
                                                 : kLines * ceil_div(Config::kWgmmaN, kLine));
           i += 32) {
        prefetch_to_l2(Config::kSwapped
                           ? nearest(i % Config::kMmasM * 64, i / Config::kMmasM)
                           : nearest(i % kLines / 16 * 64 + i % 16, i / kLines * kLine));
      }
    }
  }

  // Whether all the elements up to this one are inside C, and any pairs of them are aligned.
  CKTUNE_INLINE bool is_plain(int last_row, int last_column) const {
    bool plain = last_row < rows && last_column < columns;
    CKTUNE_UNROLL
    for (int tensor = 0; tensor < kTensorCount; ++tensor) {
      if (has_pairs(tensor))
        plain &=
            is_aligned(first.tensors[tensor], sizeof(Pair)) && !(is_full(tensor) && first.ld % 2);
    }
    return plain;
  }

  template <bool kPlain>
  CKTUNE_INLINE Packed load(int tensor, int row, int column) const {
    if (kPlain && has_pairs(tensor)) return load_global<Packed>(place(first, tensor, row, column));
    Pair pair{};
    CKTUNE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (kPlain || ((!varies_by_row(tensor) || row < rows) &&
                     (!varies_by_column(tensor) || column + i < columns)))
        pair.at[i] = load_global<Stored>(place(first, tensor, row, column + i));
    }
    return bit_cast<Packed>(pair);
  }

  // For element i of the group at this wgmma and column.
  CKTUNE_INLINE Sum operator()(Sum sum, int mma, int column, int i) const {
    float operands[Fusion::kSlots];
    CKTUNE_UNROLL
    for (int tensor = 0; tensor < kTensorCount; ++tensor)
      operands[tensor] =
          widen(bit_cast<Pair>(load<false>(tensor, 64 * mma + i / 2 * 8, column)).at[i % 2]);
    return epilogue(sum, operands);
  }

  // For at most kRun groups of one wgmma, from this column on. The loops have fixed lengths, or the
  // compiler would not unroll them fully and the sums would have to be in memory.
  CKTUNE_INLINE void apply_run(Sum* sums, int mma, int column, int groups) const {
    Packed d[Fusion::kSlots][2 * kRun];
    const auto load_all = [&](auto load_one) {
      CKTUNE_UNROLL
      for (int i = 0; i < 2 * kRun; ++i) {
        if (i >= 2 * groups) continue;
        CKTUNE_UNROLL
        for (int tensor = 0; tensor < kTensorCount; ++tensor) {
          const int same =
              (varies_by_column(tensor) ? i / 2 * 2 : 0) + (varies_by_row(tensor) ? i % 2 : 0);
          d[tensor][i] = same < i ? d[tensor][same]
                                  : load_one(tensor, 64 * mma + i % 2 * 8, column + i / 2 * 8);
        }
      }
    };
    if (is_plain(64 * mma + 8, column + 8 * groups - 7)) {
      load_all([&](int tensor, int row, int at) { return load<true>(tensor, row, at); });
    } else {
      load_all([&](int tensor, int row, int at) { return load<false>(tensor, row, at); });
    }
    CKTUNE_UNROLL
    for (int i = 0; i < 4 * kRun; ++i) {
      if (i >= 4 * groups) continue;
      float operands[Fusion::kSlots];
      CKTUNE_UNROLL
      for (int tensor = 0; tensor < kTensorCount; ++tensor)
        operands[tensor] = widen(bit_cast<Pair>(d[tensor][i / 2]).at[i % 2]);
      sums[i] = epilogue(sums[i], operands);
    }
  }

  CKTUNE_INLINE void apply(Sum* sums, int mma, int column, int groups) const {
    CKTUNE_UNROLL
    for (int group = 0; group < Config::kGroupsPerMma; group += kRun) {
      if (group < groups)
        apply_run(sums + 4 * group, mma, column + 8 * group, smaller(kRun, groups - group));
    }
  }

  CKTUNE_INLINE void apply(Accumulators<Config>& sums) const {
    CKTUNE_UNROLL
    for (int mma = 0; mma < Config::kMmasM; ++mma) apply(sums[mma], mma, 0, Config::kGroupsPerMma);
  }
};

#else

constexpr bool kFused = false;

template <class Config>
struct FusedEpilogue {
  using Sum = typename Config::Sum;

  CKTUNE_INLINE FusedEpilogue(const Output<Config>&, const Extent&, WarpOrigin) {}
  CKTUNE_INLINE static void prefetch(const Output<Config>&, const Extent&, WarpOrigin) {}
  CKTUNE_INLINE Sum operator()(Sum sum, int, int, int) const { return sum; }
  CKTUNE_INLINE void apply(Sum*, int, int, int) const {}
  CKTUNE_INLINE void apply(Accumulators<Config>&) const {}
};

#endif

}  // namespace hopper
