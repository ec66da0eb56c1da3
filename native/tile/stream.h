// Stream-K's exchange of sums between blocks, through the workspace. common/stream_k.h divides
// the work.
#pragma once
#include "common/stream_k.h"
#include "tile/pipelines.h"

namespace tile {

// One block's sums, in the order of its registers, and then a line for a flag.
struct WorkspacePartials {
  using Run = Pack<Sum, 4>;
  static constexpr int kFlagOffset = kRows * kColumns * sizeof(Sum), kBytes = kFlagOffset + 128;

  u8* start;

  CKTUNE_INLINE WorkspacePartials(void* workspace, u32 block)
      : start(static_cast<u8*>(workspace) + u64{block} * kBytes) {}

  // Calls visit(an instruction tile's sums, the first of four, their place in the workspace).
  template <class Visit>
  CKTUNE_INLINE void for_each_run(Wave& wave, Visit visit) const {
    u8* place = start + fresh_thread_index() * sizeof(Run);
    CKTUNE_UNROLL
    for (int tile = 0; tile < kRowRepeats * kColumnRepeats; ++tile) {
      CKTUNE_UNROLL
      for (int first = 0; first < Instruction::kSums; first += 4, place += kThreads * sizeof(Run)) {
        visit(wave.sums[tile / kColumnRepeats][tile % kColumnRepeats], first, place);
      }
    }
  }

  CKTUNE_INLINE void publish(Wave& wave) const {
    for_each_run(wave, [](auto& sums, int i, u8* place) {
      store_global(place, Run{{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}});
    });
    grid_fence();
    block_sync();
    if (thread_index() == 0) store_flag(start + kFlagOffset, kFlagSet);
  }

  CKTUNE_INLINE void collect(Wave& wave) const {
    if (thread_index() == 0) {
      await_flag(start + kFlagOffset, kFlagSet);
      store_flag(start + kFlagOffset, 0);
    }
    block_sync();
    grid_fence();
    for_each_run(wave, [](auto& sums, int first, u8* place) {
      const Run run = load_global<Run>(place);
      CKTUNE_UNROLL
      for (int i = 0; i < 4; ++i) sums[first + i] += run.at[i];
    });
  }
};

// Whether this block now holds the tile's whole sums.
CKTUNE_INLINE bool reduce_stream_k(Wave& wave, const StreamK& stream, WorkItem item,
                                   void* workspace) {
  if (!stream.finishes(item)) {
    WorkspacePartials(workspace, stream.worker).publish(wave);
    return false;
  }
  stream.for_each_peer(item, [&](u32 block) { WorkspacePartials(workspace, block).collect(wave); });
  return true;
}

}  // namespace tile
