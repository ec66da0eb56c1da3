// A wave's part of the tile in fp32, by plain FMA. Its lanes form a grid eight columns wide.
#pragma once
#include "multistage/operand.h"

namespace multistage {

// One lane's kCount rows of A, or columns of B, at four consecutive K. kLanes lanes lie along it.
template <class Tile, int kCount, int kLanes>
struct FmaFragment {
  // How many of them are adjacent, so that one read takes them all.
  static constexpr int kRun = Tile::kKMajor ? 1 : smaller(kCount, 4);

  float at[4][kCount];

  CKTUNE_INLINE static u32 index(u32 lane, int i) {
    return (i / kRun * kLanes + lane) * kRun + i % kRun;
  }

  CKTUNE_INLINE FmaFragment(Tile tile, u32 first, u32 lane, u32 first_k) {
    const u32 base = tile.at(first + index(lane, 0), first_k);
    CKTUNE_UNROLL
    for (int i = 0; i < kCount; i += kRun) {
      if constexpr (Tile::kKMajor) {
        const auto along_k = load_shared_at<Pack<float, 4>>(base, Tile{0}.at(index(0, i), 0));
        CKTUNE_UNROLL
        for (int k = 0; k < 4; ++k) at[k][i] = along_k.at[k];
      } else {
        CKTUNE_UNROLL
        for (int k = 0; k < 4; ++k) {
          const auto run = load_shared_at<Pack<float, kRun>>(base, Tile{0}.at(index(0, i), k));
          CKTUNE_UNROLL
          for (int j = 0; j < kRun; ++j) at[k][i + j] = run.at[j];
        }
      }
    }
  }
};

struct Wave : WavePlace {
  static constexpr int kLaneColumns = 8, kLaneRows = kWaveSize / kLaneColumns;
  static constexpr int kOwnRows = kHeight / kLaneRows, kOwnColumns = kWidth / kLaneColumns;
  static_assert(kWarpDepth == 4);
  using FragmentA = FmaFragment<OperandA::Tile, kOwnRows, kLaneRows>;
  using FragmentB = FmaFragment<OperandB::Tile, kOwnColumns, kLaneColumns>;

  // In Z order. NVIDIA serves a 16-byte read in two passes rather than four only if each lane has
  // the same address as the next lane, or as the next but one.
  u32 lane_row = (lane >> 1 & 1) | (lane >> 4 << 1);
  u32 lane_column = (lane & 1) | (lane >> 1 & 6);
  float sums[kOwnRows][kOwnColumns] = {};

  CKTUNE_INLINE void multiply(OperandA::Tile a_tile, OperandB::Tile b_tile, u32 first_k) {
    const FragmentA a(a_tile, row, lane_row, first_k);
    const FragmentB b(b_tile, column, lane_column, first_k);
    CKTUNE_UNROLL
    for (int k = 0; k < 4; ++k) {
      CKTUNE_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        CKTUNE_UNROLL
        for (int step = 0; step < kOwnColumns; ++step) {
          // Back and forth, so that every FMA shares an operand with the one before it.
          const int j = i % 2 ? kOwnColumns - 1 - step : step;
          sums[i][j] += a.at[k][i] * b.at[k][j];
        }
      }
    }
  }

  // Calls visit(row, column, sums) for each run of sums that are adjacent in a row of the tile.
  template <class Visit>
  CKTUNE_INLINE void for_each_run(Visit visit) const {
    CKTUNE_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      CKTUNE_UNROLL
      for (int j = 0; j < kOwnColumns; j += FragmentB::kRun) {
        Pack<float, FragmentB::kRun> run;
        CKTUNE_UNROLL
        for (int x = 0; x < FragmentB::kRun; ++x) run.at[x] = sums[i][j + x];
        visit(row + FragmentA::index(lane_row, i), column + FragmentB::index(lane_column, j), run);
      }
    }
  }
};

}  // namespace multistage
