// compv4 on NVIDIA with a ring of kStages buffers, which cp.async fills.
//
// A warp issues in order, and a burst of copies stalls it until L2 has caught up. So, as on CDNA,
// the loop spreads a step's copies evenly among its slices of K. The ring gives even the last copy
// of a step a whole step to arrive.
#pragma once
#include "tile/ring_operands.h"

namespace tile {

// With kChainsTiles, a tile's last steps copy the first steps of the block's next tile, so that the
// ring never runs empty. The epilogue between them uses the one buffer that is free.
struct TileChain {
  const Operands* next = nullptr;  // The next tile's, which count only if has_next.
  bool has_next = false;
  bool filled = false;   // Whether the previous tile has copied this one's first steps.
  u32 first_buffer = 0;  // Where this tile's first step is.
};

#if !defined(CKTUNE_AMD)

// The loop of a warp with kRepeats rows of instruction tiles. It multiplies one group of rows while
// it reads the next group's fragments. With few rows, one group has them all. Otherwise there are
// two, and B's fragments are replaced as they fall free. That takes fewer registers, and spreads
// the reads more evenly.
template <int kRepeats, class A, class B>
struct RingLoop {
  using Reader = FragmentReader<typename A::Tile, typename B::Tile>;
  static constexpr int kGroups = kRowRepeats >= 4 ? 2 : 1;
  static constexpr int kCopies = A::kPasses + B::kPasses;  // Of each thread, in one step.
  static constexpr u32 kLastBuffer = larger(kStages - 1, 0) * kBufferBytes;

  Copier<A> a;
  Copier<B> b;
  const Reader reader;
  u32 reading, filling;  // Buffers, by their offsets.
  Wave::Fragments next;

  CKTUNE_INLINE static int first_row(int group) { return kRepeats * group / kGroups; }

  CKTUNE_INLINE static int first_copy(int slice) { return kCopies * slice / kSlices; }

  CKTUNE_INLINE void copy(int begin, int end) {
    CKTUNE_UNROLL
    for (int i = begin; i < end; ++i) {
      if (i < A::kPasses) {
        a.copy(filling, i);
      } else {
        b.copy(filling + A::kBytes, i - A::kPasses);
      }
    }
  }

  CKTUNE_INLINE void end_copies() {
    commit_copies();
    a.advance(), b.advance();
  }

  CKTUNE_INLINE static void await_next_step() {
    wait_for_copies<larger(kStages - 2, 0)>();
    block_sync();
  }

  CKTUNE_INLINE void read_a(int slice, int group) {
    CKTUNE_UNROLL
    for (int i = first_row(group); i < first_row(group + 1); ++i)
      reader.read_a(next, reading, slice, i);
  }

  CKTUNE_INLINE void read_b(int slice) {
    CKTUNE_UNROLL
    for (int j = 0; j < kColumnRepeats; ++j) reader.read_b(next, reading, slice, j);
  }

  CKTUNE_INLINE void multiply_group(Wave& wave, int slice, int group) {
    const Wave::Fragments current = next;
    const bool ends_slice = group == kGroups - 1;
    const int next_slice = ends_slice ? (slice + 1) % kSlices : slice;
    // The barrier comes ahead of a step's last group, which then covers the next step's first
    // reads.
    const bool ends_step = ends_slice && slice == kSlices - 1;
    const auto copy_share = [&] {
      if (group == 0) copy(first_copy(slice), first_copy(slice + 1));
    };
    if (ends_step) {
      copy_share();
      end_copies();
      await_next_step();
      filling = reading;
      reading = reading == kLastBuffer ? 0 : reading + kBufferBytes;
    }
    // Reads go ahead of copies, since ptxas pads each change from one to the other.
    if constexpr (kGroups == 1) read_b(next_slice);
    read_a(next_slice, (group + 1) % kGroups);
    if (!ends_step) copy_share();

    if constexpr (kGroups == 1) {
      wave.template multiply<kRepeats>(current);
    } else {
      CKTUNE_UNROLL
      for (int j = 0; j < kColumnRepeats; ++j) {
        CKTUNE_UNROLL
        for (int i = first_row(group); i < first_row(group + 1); ++i)
          Instruction::multiply(wave.products(i, j), current.a[i], current.b[j]);
        if (ends_slice) reader.read_b(next, reading, next_slice, j);
      }
    }
  }

  CKTUNE_INLINE void run_step(Wave& wave, u32 step) {
    wave.begin_step(step);
    CKTUNE_UNROLL
    for (int i = 0; i < kSlices * kGroups; ++i) multiply_group(wave, i / kGroups, i % kGroups);
    wave.end_step();
  }

  // Steps past the last copy zeros, and so does the part of a last step that is past `end_k`.
  CKTUNE_INLINE static void run(Wave& wave, const Operands& operands, u32 first, u32 last,
                                u32 end_k, TileChain& chain) {
    const u32 loading = chain.filled ? first + kStages - 1 : first;
    RingLoop ring{{operands.a, loading, end_k}, {operands.b, loading, end_k}, Reader(wave)};
    ring.start(chain);
    const bool continues = kChainsTiles && chain.has_next && last - first >= kStages - 1;
    // One loop serves both parts: the steps that copy this tile, and those that copy the next.
    u32 step = first, end = continues ? last + 2 - kStages : last + 1;
    CKTUNE_NO_UNROLL
    while (true) {
      CKTUNE_NO_UNROLL
      do ring.run_step(wave, step);
      while (++step < end);
      if (!kChainsTiles || step > last) break;
      if constexpr (kChainsTiles) {
        ring.a = Copier<A>(chain.next->a, first, end_k);
        ring.b = Copier<B>(chain.next->b, first, end_k);
      }
      end = last + 1;
    }
    if (!continues) finish_copies();
    chain.filled = continues;
    chain.first_buffer = continues ? ring.reading : 0;
    if constexpr (kChainsTiles) wave.free_buffer = ring.filling;
  }

  // Fills all but one buffer, unless the previous tile has, and reads the first fragments.
  CKTUNE_INLINE void start(const TileChain& chain) {
    block_sync();
    if (!chain.filled) {
      CKTUNE_NO_UNROLL
      for (filling = 0; filling < kLastBuffer; filling += kBufferBytes) {
        copy(0, kCopies);
        end_copies();
      }
      await_next_step();
    }
    reading = chain.first_buffer;
    filling = reading == 0 ? kLastBuffer : reading - kBufferBytes;
    read_b(0);
    read_a(0, 0);
  }
};

// The last row of warps has a loop of its own, if it is short. It is a template, since not
// every kind of operand can be copied.
template <class Copyable>
CKTUNE_INLINE void run_ring(Wave& wave, const Copyable& operands, u32 first, u32 last, u32 end_k,
                            TileChain& chain) {
  using A = decltype(operands.a);
  using B = decltype(operands.b);
  if constexpr (kLastRowRepeats < kRowRepeats) {
    if (uniform(wave.row) == kRows - kLastRowRepeats * kWarpSide)
      return RingLoop<kLastRowRepeats, A, B>::run(wave, operands, first, last, end_k, chain);
  }
  RingLoop<kRowRepeats, A, B>::run(wave, operands, first, last, end_k, chain);
}

#endif

}  // namespace tile
