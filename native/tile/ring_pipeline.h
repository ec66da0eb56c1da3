// compv4 on NVIDIA with a ring of kStages buffers, which cp.async fills.
//
// A warp issues in order, and a burst of copies stalls it until L2 has caught up. So, as on CDNA,
// the loop spreads a step's copies evenly among its slices of K. The ring gives
// even the last copy of a step a whole step to arrive.
#pragma once
#include "tile/pipelines.h"

namespace tile {

constexpr int kCopies = OperandA::kPasses + OperandB::kPasses;  // Of each thread, in one step.

// Steps past the last copy zeros, and so does the part of a last step that is past `end_k`.
// It is a template, since not every kind of operand can be copied.
template <class Copyable>
CKTUNE_INLINE void run_ring(Wave& wave, const Copyable& operands, u32 first, u32 last, u32 end_k) {
  constexpr u32 kLastBuffer = larger(kStages - 1, 0) * kBufferBytes;
  // The barrier comes ahead of a step's last slice, which then covers the next step's first reads.
  // That slice makes the first of a buffer's copies, and the next step's other slices the rest.
  constexpr int kCopiesAtOnce = kCopies / kSlices;
  u32 reading = 0, filling = 0, loading = first;
  const auto copy = [&](int begin, int end) {
    CKTUNE_UNROLL
    for (int i = begin; i < end; ++i) {
      if (i < OperandA::kPasses) {
        operands.a.copy({filling}, loading, i, end_k);
      } else {
        operands.b.copy({filling + OperandA::kBytes}, loading, i - OperandA::kPasses, end_k);
      }
    }
  };
  const auto await_next_step = [&] {
    wait_for_copies<larger(kStages - 2, 0)>();
    block_sync();
  };

  block_sync();
  CKTUNE_NO_UNROLL
  for (; filling < kLastBuffer; filling += kBufferBytes, ++loading) {
    copy(0, kCopies);
    commit_copies();
  }
  copy(0, kCopiesAtOnce);
  await_next_step();
  Wave::Fragments next;
  wave.read(next, reading, 0);

  CKTUNE_NO_UNROLL
  for (u32 step = first; step <= last; ++step) {
    wave.begin_step(step);
    CKTUNE_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const Wave::Fragments current = next;
      const int next_slice = (slice + 1) % kSlices;
      if (next_slice == 0) {
        commit_copies();
        await_next_step();
        filling = reading;
        reading = reading == kLastBuffer ? 0 : reading + kBufferBytes;
        ++loading;
      }
      // Reads go ahead of copies, since ptxas pads each change from one to the other.
      CKTUNE_UNROLL
      for (int read = 0; read < kSliceReads; ++read) wave.read_one(next, reading, next_slice, read);
      copy(kCopies * next_slice / kSlices, kCopies * (next_slice + 1) / kSlices);
      wave.multiply(current);
    }
    wave.end_step();
  }
  finish_copies();
}

}  // namespace tile
