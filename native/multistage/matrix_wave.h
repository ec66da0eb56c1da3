// A wave's part of the tile, by 16 x 16 matrix instructions.
#pragma once
#include "multistage/operand.h"
#include "tile/instruction.h"

namespace multistage {

using tile::Instruction;
using Fragment = Instruction::AFragment;

#if defined(CKTUNE_AMD)

template <bool kIsA, class Tile>
CKTUNE_INLINE Fragment read_fragment(Tile from, u32 first, u32 k, u32 lane) {
  return Instruction::read_a(from, first, k * sizeof(Element), lane);
}

#else

// The instruction would truncate.
CKTUNE_INLINE u32 round_to_tf32(u32 bits) {
#if defined(CKTUNE_EMULATOR)
  const bool finite = (bits & 0x7fffffff) < 0x7f800000;
  return finite ? (bits + 0x1000) & ~0x1fffu : bits;
#elif CKTUNE_SM >= 90
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<float>(bits)));
  return bits;
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<float>(bits)));
  return bits;
#endif
}

// A fragment is four blocks, of eight rows or columns by half of the instruction's K. A's blocks go
// along M first, and B's along K.
template <bool kIsA, class Tile>
CKTUNE_INLINE Fragment read_fragment(Tile from, u32 first, u32 k, u32 lane) {
  const auto index_of = [&](u32 block) { return first + 8 * (kIsA ? block % 2 : block / 2); };
  const auto k_of = [&](u32 block) { return k + kWarpDepth / 2 * (kIsA ? block / 2 : block % 2); };
  Fragment fragment;
  if constexpr (Tile::kKMajor) {
    fragment = tile::load_matrices(from.at(index_of(lane / 8) + lane % 8, k_of(lane / 8)));
  } else if constexpr (sizeof(Element) == 2) {
    fragment =
        tile::load_transposed_matrices(from.at(index_of(lane / 8), k_of(lane / 8) + lane % 8));
  } else {
    const u32 base = from.at(first + lane / 4, k + lane % 4);
    CKTUNE_UNROLL
    for (int block = 0; block < 4; ++block) {
      const int offset = Tile{0}.at(index_of(block) - first, k_of(block) - k);
      fragment.at[block] = load_shared_at<u32>(base, offset);
    }
  }
  if constexpr (kSame<Element, tf32>) {
    CKTUNE_UNROLL
    for (int i = 0; i < 4; ++i) fragment.at[i] = round_to_tf32(fragment.at[i]);
  }
  return fragment;
}

#endif

struct Wave : WavePlace {
  static constexpr int kDown = kHeight / kWarpSide, kAcross = kWidth / kWarpSide;

  Instruction::Sums sums[kDown][kAcross] = {};

  CKTUNE_INLINE void multiply(OperandA::Tile a_tile, OperandB::Tile b_tile, u32 k) {
    Fragment a[kDown];
    CKTUNE_UNROLL
    for (int i = 0; i < kDown; ++i) {
      a[i] = read_fragment<true>(a_tile, row + i * kWarpSide, k, lane);
    }
    CKTUNE_UNROLL
    for (int j = 0; j < kAcross; ++j) {
      const Fragment b = read_fragment<false>(b_tile, column + j * kWarpSide, k, lane);
      CKTUNE_UNROLL
      for (int i = 0; i < kDown; ++i) Instruction::multiply(sums[i][j], a[i], b);
    }
  }

  // Calls visit(row, column, sums) for each run of sums that are adjacent in a row of the tile.
  template <class Visit>
  CKTUNE_INLINE void for_each_run(Visit visit) const {
    CKTUNE_UNROLL
    for (int i = 0; i < kDown; ++i) {
      CKTUNE_UNROLL
      for (int j = 0; j < kAcross; ++j) {
        tile::for_each_run(sums[i][j], lane, [&](u32 down, u32 across, auto run) {
          visit(row + i * kWarpSide + down, column + j * kWarpSide + across, run);
        });
      }
    }
  }
};

}  // namespace multistage
