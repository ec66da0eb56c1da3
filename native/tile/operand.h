// Moving one operand from global memory, through registers, to its shared tile.
#pragma once
#include "tile/shared_tile.h"

namespace tile {

constexpr int kThreads = kWaveRows * kWaveColumns * kWaveSize;

constexpr int power_of_two_below(int value) {
  return value < 2 ? 1 : 2 * power_of_two_below(value / 2);
}

// The tile has kExtent lines: A's rows or B's columns. A thread's unit of work is one 16-byte
// vector or, where K is not contiguous, the vectors at kUnitDepth consecutive K, which it
// transposes in registers.
template <int kExtent, bool kKMajor, bool kPadded>
struct Operand {
  using Tile = SharedTile<!kKMajor>;
  using Vector = Words<16>;
  static constexpr int kBytes = kExtent * kLineBytes;
  static constexpr int kVectors = kBytes / 16;
  static constexpr int kPerWord = 4 / sizeof(Element);
  static constexpr int kUnitDepth =
      kKMajor ? 1 : smaller(kVector, larger(kPerWord, power_of_two_below(kVectors / kThreads)));
  static constexpr int kAcross = (kKMajor ? kDepth : kExtent) / kVector;
  static constexpr int kUnits = kVectors / kUnitDepth;
  static constexpr int kPasses = ceil_div(kUnits, kThreads);
  static_assert(kExtent % kVector == 0);

  // Where the chip can copy straight to shared memory, load() only notes the step and write() makes
  // the copy. On NVIDIA a trip through registers costs the L1 cache three passes instead of one.
  static constexpr bool kDirect = kDirectCopies && kKMajor;

  struct Staged {
    Vector at[kPasses][kUnitDepth];
    u32 step;
  };

  struct Place {
    u32 line, k;
  };

  const Element* corner;  // The tile's first line, at K = 0.
  i64 ld;
  u32 lines;             // How many of its lines are inside the matrix.
  u32 offsets[kPasses];  // In bytes. One uniform base plus 32 bits saves a register for each load.

  // Whether load() may be used: every vector is aligned, and either wholly inside or wholly
  // outside.
  CKTUNE_INLINE static bool suits_vectors(const Element* matrix, i64 ld, u32 size) {
    return is_aligned(matrix, 16) && ld % kVector == 0 && ld < kLongestVectorLd &&
           (kKMajor || size % kVector == 0);
  }

  CKTUNE_INLINE Operand(const Element* matrix, i64 ld, u32 size, u32 first)
      : corner(matrix + (kKMajor ? first * ld : first)),
        ld(ld),
        lines(smaller<u32>(size - first, kExtent)) {
    CKTUNE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      Place at = place(smaller<u32>(thread_index() + pass * kThreads, kUnits - 1), kUnitDepth);
      // Lines past the edge repeat the last. They reach only sums that are never stored.
      if (kPadded) at.line = smaller<u32>(at.line, lines - (kKMajor ? 1 : kVector));
      offsets[pass] =
          (kKMajor ? at.line * u32(ld) + at.k : at.k * u32(ld) + at.line) * sizeof(Element);
    }
  }

  CKTUNE_INLINE static Place place(u32 unit, u32 depth) {
    const u32 along = unit % kAcross * kVector, across = unit / kAcross * depth;
    return kKMajor ? Place{across, along} : Place{along, across};
  }

  CKTUNE_INLINE const u8* address(u32 step, int pass, int d) const {
    // With no edge to stay inside, every thread's passes are the same distance apart.
    constexpr bool kEvenPasses = !kPadded && kUnits % kThreads == 0 && kThreads % kAcross == 0;
    constexpr int kPassDistance = kEvenPasses ? kThreads / kAcross * kUnitDepth : 0;
    const Element* base =
        corner + (step * kDepth + d) * (kKMajor ? 1 : ld) + pass * kPassDistance * ld;
    return reinterpret_cast<const u8*>(base) + offsets[kEvenPasses ? 0 : pass];
  }

  CKTUNE_INLINE void load(Staged& staged, u32 step) const {
    staged.step = step;
    CKTUNE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      CKTUNE_UNROLL
      for (int d = 0; d < (kDirect ? 0 : kUnitDepth); ++d)
        staged.at[pass][d] = load_global<Vector>(address(step, pass, d));
    }
  }

  CKTUNE_INLINE void write(Tile tile, const Staged& staged) const {
    CKTUNE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 unit = thread_index() + pass * kThreads;
      if (kUnits % kThreads != 0 && unit >= kUnits) break;
      if constexpr (kKMajor) {
        static_assert(kThreads % kAcross == 0);
        const Place first = place(thread_index(), 1);
        const u32 to =
            tile.below(pass * kThreads / kAcross).offset(first.line, first.k * sizeof(Element));
        kDirect ? copy_to_shared(to, address(staged.step, pass, 0))
                : store_shared(to, staged.at[pass][0]);
      } else {
        const Place at = place(unit, kUnitDepth);
        CKTUNE_UNROLL
        for (int i = 0; i < kVector; ++i) {
          store_shared(tile.offset(at.line + i, at.k * sizeof(Element)),
                       gather(staged.at[pass], i));
        }
      }
    }
  }

  // Element i of each vector.
  CKTUNE_INLINE static auto gather(const Vector (&vectors)[kUnitDepth], int i) {
    constexpr int kBits = 8 * sizeof(Element);
    Pack<u32, kUnitDepth / kPerWord> words{};
    CKTUNE_UNROLL
    for (int d = 0; d < kUnitDepth; ++d) {
      const u32 element =
          vectors[d].at[i / kPerWord] >> (i % kPerWord * kBits) & ~0u >> (32 - kBits);
      words.at[d / kPerWord] |= element << (d % kPerWord * kBits);
    }
    return words;
  }

  // The way for what load() cannot do: the last part of K, and operands that do not suit vectors.
  // It fills with zeros, and as a rolled loop it costs the main loop no registers.
  CKTUNE_INLINE void copy_checked(Tile tile, u32 step, u32 depth) const {
    CKTUNE_NO_UNROLL
    for (u32 unit = thread_index(); unit < kVectors; unit += kThreads) {
      const Place at = place(unit, 1);
      const i64 k = step * kDepth + at.k;
      const Element* from = corner + (kKMajor ? at.line * ld + k : k * ld + at.line);
      const i64 inside = at.line >= lines || k >= depth ? 0 : kKMajor ? depth - k : lines - at.line;
      Pack<Element, kVector> elements{};
      if (inside >= kVector && is_aligned(from, 16)) {
        elements = bit_cast<Pack<Element, kVector>>(load_global<Vector>(from));
      } else {
        CKTUNE_UNROLL
        for (int i = 0; i < kVector; ++i) {
          if (i < inside) elements.at[i] = load_global<Element>(from + i);
        }
      }
      if constexpr (kKMajor) {
        store_shared(tile.offset(at.line, at.k * sizeof(Element)), bit_cast<Vector>(elements));
      } else {
        CKTUNE_UNROLL
        for (int i = 0; i < kVector; ++i)
          store_shared(tile.offset(at.line + i, at.k * sizeof(Element)), elements.at[i]);
      }
    }
  }
};

}  // namespace tile
