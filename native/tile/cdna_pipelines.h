// compv3 and compv4 on CDNA. A wave issues in order, and an MFMA runs for many cycles after it has
// issued, so a memory instruction between two MFMAs costs the matrix unit nothing. These loops
// spread a step's memory instructions evenly among its MFMAs, and pin that order.
#pragma once
#include "tile/pipelines.h"

#if defined(CKTUNE_CDNA)

namespace tile {

template <int kValue>
struct Index {
  static constexpr int value = kValue;
};

// Calls visit(Index<i>) for each i from kBegin up to kEnd.
template <int kBegin, int kEnd, class Visit>
CKTUNE_INLINE void for_each_index(Visit visit) {
  if constexpr (kEnd - kBegin == 1) {
    visit(Index<kBegin>{});
  } else if constexpr (kEnd - kBegin > 1) {
    for_each_index<kBegin, (kBegin + kEnd) / 2>(visit);
    for_each_index<(kBegin + kEnd) / 2, kEnd>(visit);
  }
}

#define CKTUNE_LAMBDA __attribute__((always_inline))

// What a wave issues in one step. A transfer is a write to LDS or a global load.
constexpr int kSliceMfmas = kRowRepeats * kColumnRepeats * Instruction::kSteps;
constexpr int kMfmas = kSlices * kSliceMfmas;
constexpr int kTransfers = OperandA::kTransfers + OperandB::kTransfers;
constexpr int kDirectTransfers = OperandA::kPasses + OperandB::kPasses;

// The steps of K that a block multiplies. Those from `first` up to `end` load as whole vectors. If
// `ragged`, step `end` counts too, and needs its elements checked.
struct Steps {
  u32 first, end;
  bool ragged;

  CKTUNE_INLINE u32 count() const { return end - first + ragged; }

  // The step that is multiplied when so many are left. A ragged one goes first.
  CKTUNE_INLINE u32 next(u32 left) const { return left > end - first ? end : end - left; }
};

// The single instructions of a main loop, and the registers that they pass data through.
struct Pipeline {
  Wave& wave;
  const Operands& operands;
  const Steps steps;
  // With arrays as members, this struct and the wave may end up in scratch memory.
  Operands::Staged& staged;
  Wave::Fragments (&fragments)[kSlices];
  u32 loading = steps.first;  // The step that the next loads fetch.
  const u32 wave_start = uniform(thread_index() / kWaveSize) * kWaveSize * 16;  // In a pass.

  // Leaves one step in the first buffer, and the next one loading. A ragged step goes first, while
  // the first whole one loads, so that the loop itself needs no checks.
  CKTUNE_INLINE void start(u32 depth) {
    load_step();
    block_sync();
    if (steps.ragged) {
      copy_ragged_step(depth);
    } else {
      operands.write(0, staged);
      load_step();
    }
    block_sync();
  }

  // Likewise with direct loads. The next step is left to the loop, unless kFillBoth.
  template <bool kFillBoth>
  CKTUNE_INLINE void start_direct(u32 depth) {
    const auto fill = [&](u32 buffer) CKTUNE_LAMBDA {
      for_each_index<0, kDirectTransfers>(
          [&](auto index) CKTUNE_LAMBDA { transfer_directly<index.value>(buffer); });
    };
    block_sync();
    if (kFillBoth && steps.ragged) fill(kBufferBytes);
    if (steps.ragged) {
      copy_ragged_step(depth);
    } else {
      fill(0);
      if (kFillBoth) fill(kBufferBytes);
    }
    finish_direct_loads();
    block_sync();
  }

  CKTUNE_INLINE void copy_ragged_step(u32 depth) const {
    operands.a.copy_checked({0}, steps.end, depth);
    operands.b.copy_checked({OperandA::kBytes}, steps.end, depth);
  }

  CKTUNE_INLINE void load_step() {
    operands.load(staged, loading, loading < steps.end);
    ++loading;
  }

  // Each vector's registers are written to LDS, and then loaded again.
  template <int kIndex>
  CKTUNE_INLINE void transfer(u32 buffer) {
    if constexpr (kIndex < OperandA::kTransfers) {
      transfer_of<kIndex>(operands.a, staged.a, buffer);
    } else {
      transfer_of<kIndex - OperandA::kTransfers>(operands.b, staged.b, buffer + OperandA::kBytes);
    }
    if constexpr (kIndex == kTransfers - 1) ++loading;
  }

  template <int kIndex, class Source>
  CKTUNE_INLINE void transfer_of(const Source& source, typename Source::Staged& vectors, u32 tile) {
    constexpr int kEach = Source::kPassWrites + Source::kUnitDepth;
    constexpr int kPass = kIndex / kEach, kPart = kIndex % kEach;
    if constexpr (kPart < Source::kPassWrites) {
      source.write_part({tile}, vectors, kPass, kPart);
    } else {
      constexpr int kLoad = kPart - Source::kPassWrites;
      vectors.at[kPass][kLoad] = source.load_vector(loading, kPass, kLoad, loading < steps.end);
    }
  }

  template <int kIndex>
  CKTUNE_INLINE void transfer_directly(u32 buffer) {
    const u32 to = buffer + wave_start;
    const bool wanted = loading < steps.end;
    if constexpr (kIndex < OperandA::kPasses) {
      operands.a.load_directly(to, loading, kIndex, wanted);
    } else {
      operands.b.load_directly(to + OperandA::kBytes, loading, kIndex - OperandA::kPasses, wanted);
    }
    if constexpr (kIndex == kDirectTransfers - 1) ++loading;
  }

  // A range of the step's MFMAs. Neighbours add to different sums, so none waits for the last.
  template <int kBegin, int kEnd>
  CKTUNE_INLINE void multiply() {
    CKTUNE_UNROLL
    for (int index = kBegin; index < kEnd; ++index) {
      const Wave::Fragments& slice = fragments[index / kSliceMfmas];
      const int i = index / kColumnRepeats % kRowRepeats, j = index % kColumnRepeats;
      const int part = index % kSliceMfmas / (kRowRepeats * kColumnRepeats);
      Instruction::multiply_part(wave.products(i, j), slice.a[i], slice.b[j], part);
    }
  }

  // Spreads issue(0) to issue(kCount - 1) among a range of MFMAs. The range ends with an MFMA,
  // which covers the wait for LDS that follows.
  template <int kBegin, int kEnd, int kCount, class Issue>
  CKTUNE_INLINE void interleave(Issue issue) {
    if constexpr (kCount == 0) multiply<kBegin, kEnd>();
    for_each_index<0, kCount>([&](auto index) CKTUNE_LAMBDA {
      constexpr int kIndex = index.value, kLength = kEnd - kBegin;
      issue(index);
      keep_order();
      multiply<kBegin + kLength * kIndex / kCount, kBegin + kLength*(kIndex + 1) / kCount>();
      keep_order();
    });
  }
};

// One buffer. A step's MFMAs run in three phases, beside: the reads of its later slices; the next
// step's writes and the loads of the one after; and the reads of the next step's early slices.
CKTUNE_INLINE void run_interleaved_compv3(Pipeline& pipeline) {
  constexpr int kEarly = larger(1, kSlices / 2), kLate = kSlices - kEarly;
  constexpr int kWritesBegin = kLate ? ceil_div(kMfmas, 4) : 0;
  constexpr int kWritesEnd = larger(kWritesBegin, kMfmas - ceil_div(kMfmas, 4));
  CKTUNE_UNROLL
  for (int slice = 0; slice < kEarly; ++slice)
    pipeline.wave.read(pipeline.fragments[slice], 0, slice);
  CKTUNE_NO_UNROLL
  for (u32 left = pipeline.steps.count(); left; --left) {
    pipeline.wave.begin_step(pipeline.steps.next(left));
    Wave::Fragments next[kEarly];
    pipeline.interleave<0, kWritesBegin, kLate * kSliceReads>([&](auto index) CKTUNE_LAMBDA {
      const int slice = kEarly + index.value / kSliceReads;
      pipeline.wave.read_one(pipeline.fragments[slice], 0, slice, index.value % kSliceReads);
    });
    block_sync();
    pipeline.interleave<kWritesBegin, kWritesEnd, kTransfers>(
        [&](auto index) CKTUNE_LAMBDA { pipeline.transfer<index.value>(0); });
    block_sync();
    pipeline.interleave<kWritesEnd, kMfmas, kEarly * kSliceReads>([&](auto index) CKTUNE_LAMBDA {
      const int slice = index.value / kSliceReads;
      pipeline.wave.read_one(next[slice], 0, slice, index.value % kSliceReads);
    });
    CKTUNE_UNROLL
    for (int slice = 0; slice < kEarly; ++slice) pipeline.fragments[slice] = next[slice];
    pipeline.wave.end_step();
  }
}

// Two buffers. Each slice's MFMAs run beside the next slice's reads, and ahead of the step's one
// barrier also beside a share of the transfers to the other buffer.
CKTUNE_INLINE void run_interleaved_compv4(Pipeline& pipeline) {
  constexpr int kPhases = larger(1, kSlices - 1), kReads = kSlices > 1 ? kSliceReads : 0;
  constexpr int kPhaseMfmas = kSlices > 1 ? kSliceMfmas : kMfmas / 2;
  u32 buffer = 0;
  pipeline.wave.read(pipeline.fragments[0], buffer, 0);
  CKTUNE_NO_UNROLL
  for (u32 left = pipeline.steps.count(); left; --left) {
    pipeline.wave.begin_step(pipeline.steps.next(left));
    for_each_index<0, kPhases>([&](auto phase) CKTUNE_LAMBDA {
      constexpr int kPhase = phase.value, kFirst = kTransfers * kPhase / kPhases;
      constexpr int kCount = kReads + kTransfers * (kPhase + 1) / kPhases - kFirst;
      pipeline.interleave<kPhase * kPhaseMfmas, (kPhase + 1) * kPhaseMfmas, kCount>(
          [&](auto index) CKTUNE_LAMBDA {
            if constexpr (index.value < kReads) {
              pipeline.wave.read_one(pipeline.fragments[kPhase + 1], buffer, kPhase + 1,
                                     index.value);
            } else {
              pipeline.transfer<kFirst + index.value - kReads>(kBufferBytes - buffer);
            }
          });
    });
    block_sync();
    buffer = kBufferBytes - buffer;
    Wave::Fragments next;
    pipeline.interleave<kPhases * kPhaseMfmas, kMfmas, kSliceReads>(
        [&](auto index) CKTUNE_LAMBDA { pipeline.wave.read_one(next, buffer, 0, index.value); });
    pipeline.fragments[0] = next;
    pipeline.wave.end_step();
  }
}

// The same with direct loads. They refill a buffer as soon as the barrier has freed it, and have
// until the next barrier to arrive.
CKTUNE_INLINE void run_direct_compv4(Pipeline& pipeline) {
  constexpr int kLastBegin = kMfmas - kSliceMfmas;
  u32 buffer = 0;
  pipeline.wave.read(pipeline.fragments[0], buffer, 0);
  CKTUNE_NO_UNROLL
  for (u32 left = pipeline.steps.count(); left; --left) {
    pipeline.wave.begin_step(pipeline.steps.next(left));
    for_each_index<1, kSlices>([&](auto slice) CKTUNE_LAMBDA {
      constexpr int kSlice = slice.value;
      pipeline.interleave<(kSlice - 1) * kSliceMfmas, kSlice * kSliceMfmas, kSliceReads>(
          [&](auto index) CKTUNE_LAMBDA {
            pipeline.wave.read_one(pipeline.fragments[kSlice], buffer, kSlice, index.value);
          });
    });
    finish_direct_loads();
    block_sync();
    Wave::Fragments next;
    constexpr int kCount = kSliceReads + kDirectTransfers;
    pipeline.interleave<kLastBegin, kMfmas, kCount>([&](auto index) CKTUNE_LAMBDA {
      if constexpr (index.value < kSliceReads) {
        pipeline.wave.read_one(next, kBufferBytes - buffer, 0, index.value);
      } else {
        pipeline.transfer_directly<index.value - kSliceReads>(buffer);
      }
    });
    pipeline.fragments[0] = next;
    buffer = kBufferBytes - buffer;
    pipeline.wave.end_step();
  }
  finish_direct_loads();
}

// compv4 with the interwave scheduler. Each SIMD holds two of the block's eight waves, and the
// second runs one barrier behind the first. So one multiplies a cluster, at raised priority, while
// the other issues memory instructions. A cluster is half of the rows of one slice.
template <bool kDirect>
CKTUNE_INLINE void run_ping_pong(Pipeline& pipeline) {
  constexpr int kHalfRows = kRowRepeats / 2, kClusters = 2 * kSlices;
  Wave& wave = pipeline.wave;
  const bool behind = uniform(thread_index() / (kThreads / 2));
  u32 buffer = 0;
  if (behind) block_sync();
  CKTUNE_NO_UNROLL
  for (u32 left = pipeline.steps.count(); left; --left) {
    pipeline.wave.begin_step(pipeline.steps.next(left));
    for_each_index<0, kClusters>([&](auto cluster) CKTUNE_LAMBDA {
      constexpr int kCluster = cluster.value, kSlice = kCluster / 2;
      constexpr int kTop = kCluster % 2 * kHalfRows;
      Wave::Fragments& slice = pipeline.fragments[kSlice];
      CKTUNE_UNROLL
      for (int index = kTop ? kColumnRepeats + kTop : 0; index < kColumnRepeats + kTop + kHalfRows;
           ++index) {
        pipeline.wave.read_one(slice, buffer, kSlice, index);
      }
      const u32 other = kBufferBytes - buffer;
      if constexpr (kDirect) {  // They go in the first half of the step, to have time to arrive.
        constexpr int kBegin = kDirectTransfers * smaller(kCluster, kSlices) / kSlices;
        constexpr int kEnd = kDirectTransfers * smaller(kCluster + 1, kSlices) / kSlices;
        for_each_index<kBegin, kEnd>(
            [&](auto index) CKTUNE_LAMBDA { pipeline.transfer_directly<index.value>(other); });
        if constexpr (kCluster == kClusters - 1) finish_direct_loads();
      } else {
        constexpr int kBegin = kTransfers * kCluster / kClusters;
        constexpr int kEnd = kTransfers * (kCluster + 1) / kClusters;
        for_each_index<kBegin, kEnd>([&](auto index)
                                         CKTUNE_LAMBDA { pipeline.transfer<index.value>(other); });
      }
      keep_order();
      block_sync();
      set_wave_priority<1>();
      keep_order();
      for_each_index<0, Instruction::kSteps>([&](auto part) CKTUNE_LAMBDA {
        constexpr int kBegin =
            kSlice * kSliceMfmas + (part.value * kRowRepeats + kTop) * kColumnRepeats;
        pipeline.multiply<kBegin, kBegin + kHalfRows * kColumnRepeats>();
      });
      keep_order();
      set_wave_priority<0>();
      block_sync();
      keep_order();
    });
    buffer = kBufferBytes - buffer;
    pipeline.wave.end_step();
  }
  if (!behind) block_sync();
}

CKTUNE_INLINE void run_overlapped(Wave& wave, const Operands& operands, Steps steps, u32 depth) {
  Operands::Staged staged;
  Wave::Fragments fragments[kSlices];
  steps.first = uniform(steps.first);
  steps.end = uniform(steps.end);
  Pipeline pipeline{wave, operands, steps, staged, fragments};
  if constexpr (kDirectLoads) {
    if (operands.a.suits_direct_loads() && operands.b.suits_direct_loads()) {
      pipeline.start_direct<!kInterwave>(depth);
      return kInterwave ? run_ping_pong<true>(pipeline) : run_direct_compv4(pipeline);
    }
  }
  pipeline.start(depth);
  if constexpr (kCompV3) {
    run_interleaved_compv3(pipeline);
  } else if constexpr (kInterwave) {
    run_ping_pong<false>(pipeline);
  } else {
    run_interleaved_compv4(pipeline);
  }
}

}  // namespace tile

#endif
