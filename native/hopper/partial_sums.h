// Reducing the sums that several blocks made for one tile. They stay in the accumulators' type and
// are added in a fixed order, so a result is rounded once, and is the same in every launch.
#pragma once
#include "common/stream_k.h"
#include "hopper/epilogue.h"
#include "hopper/recompute.h"

namespace hopper {

// A split-K cluster needs neither a workspace nor a second launch: blocks send their sums into
// each other's shared memory.
struct ClusterExchange {
  u32 partials;
  Barrier landed;
  int slice;       // This block's part of K.
  int first_rank;  // The rank of the block that has this tile's first part.

  template <class Config>
  CKTUNE_INLINE void send(int owner, u32 to, const typename Config::Sum* four) const {
    send_to_block(first_rank + owner * Config::kMulticastBlocks, to, four, landed);
  }
};

// For small tiles. Each block owns a run of every thread's groups, and stores them from registers.
template <class Config>
struct SumByGroup : ClusterExchange {
  using Sum = typename Config::Sum;

  static constexpr int kRun = ceil_div(Config::kGroups, Config::kSplitK);
  static constexpr int kGroupBytes = Config::kTileWarps * kGroupBytesPerWarp;
  static constexpr int kBytes = Config::kSplitK * kRun * kGroupBytes;

  CKTUNE_INLINE int owned() const { return max(0, min(kRun, Config::kGroups - slice * kRun)); }
  CKTUNE_INLINE u32 incoming_bytes() const { return owned() * (Config::kSplitK - 1) * kGroupBytes; }

  CKTUNE_INLINE u32 slot(int from, int place) const {
    return partials + (from * kRun + place) * kGroupBytes + threadIdx.x * 16;
  }

  CKTUNE_INLINE void store(Accumulators<Config>& sums, const Scaling<Config>& scaling) const {
    for_each_group(sums, [&](Sum* four, int mma, int group) {
      const int index = mma * Config::kGroupsPerMma + group, owner = index / kRun;
      if (owner == slice) {
        store_shared(slot(slice, index % kRun), four);
      } else {
        send<Config>(owner, slot(slice, index % kRun), four);
      }
    });
    const DirectStore<Config> direct(scaling.c, scaling.extent, scaling.origin);
    landed.wait_for_cluster(0);
#pragma unroll 2
    for (int place = 0; place < owned(); ++place) {
      Sum parts[Config::kSplitK][4], total[4] = {};
      CKTUNE_UNROLL
      for (int from = 0; from < Config::kSplitK; ++from)
        load_shared(parts[from], slot(from, place));
      CKTUNE_UNROLL
      for (int from = 0; from < Config::kSplitK; ++from) add(total, parts[from]);
      const int index = slice * kRun + place;
      recompute_nans<Config>(total, scaling.extent, scaling.origin, index / Config::kGroupsPerMma,
                             index % Config::kGroupsPerMma);
      scaling.apply(total, index / Config::kGroupsPerMma, index % Config::kGroupsPerMma);
      direct.store(total, index / Config::kGroupsPerMma, index % Config::kGroupsPerMma);
    }
  }
};

// For large tiles. Each block owns a run of the warps, which end up with whole sums in their
// accumulators, and so can take the staged epilogue.
template <class Config>
struct SumByWarp : ClusterExchange {
  using Sum = typename Config::Sum;

  static constexpr int kRun = ceil_div(Config::kTileWarps, Config::kSplitK);
  static constexpr int kWarpBytes = Config::kGroups * kGroupBytesPerWarp;
  static constexpr int kBytes = kRun * (Config::kSplitK - 1) * kWarpBytes;

  CKTUNE_INLINE int owned() const { return max(0, min(kRun, Config::kTileWarps - slice * kRun)); }
  CKTUNE_INLINE u32 incoming_bytes() const { return owned() * (Config::kSplitK - 1) * kWarpBytes; }

  CKTUNE_INLINE u32 slot(int warp, int sender, int mma, int group) const {
    return partials + (sender * kRun + warp % kRun) * kWarpBytes +
           (group * Config::kMmasM + mma) * kGroupBytesPerWarp + lane() * 16;
  }

  // Whether this warp now holds the whole sums.
  CKTUNE_INLINE bool gather(Accumulators<Config>& sums, int warp) const {
    if (const int owner = warp / kRun; owner != slice) {
      for_each_group(sums, [&](Sum* four, int mma, int group) {
        send<Config>(owner, slot(warp, slice - (slice > owner), mma, group), four);
      });
      return false;
    }
    landed.wait_for_cluster(0);
    CKTUNE_NO_UNROLL
    for (int sender = 0; sender < Config::kSplitK - 1; ++sender) {
      for_each_group(sums, [&](Sum* four, int mma, int group) {
        Sum part[4];
        load_shared(part, slot(warp, sender, mma, group));
        add(four, part);
      });
    }
    return true;
  }
};

// One warp's sums in the workspace, in the order of its registers, and then a line for a flag.
template <class Config>
struct WorkspacePartials {
  using Sum = typename Config::Sum;

  static constexpr int kFlagOffset = Config::kGroups * kGroupBytesPerWarp,
                       kBytes = kFlagOffset + 128;

  u8* start;

  CKTUNE_INLINE WorkspacePartials(u8* workspace, u32 block, int warp)
      : start(workspace + (u64{block} * Config::kTileWarps + warp) * kBytes) {}

  CKTUNE_INLINE u8* slot(int mma, int group) const {
    return start + (group * Config::kMmasM + mma) * kGroupBytesPerWarp + lane() * 16;
  }

  CKTUNE_INLINE void write(Accumulators<Config>& sums) const {
    for_each_group(sums,
                   [&](Sum* four, int mma, int group) { store_to_l2(slot(mma, group), four); });
  }

  CKTUNE_INLINE void add_to(Sum* four, int mma, int group) const {
    Sum part[4];
    load_from_l2(part, slot(mma, group));
    add(four, part);
  }

  CKTUNE_INLINE void publish() const {
    __syncwarp();
    if (lane() == 0) store_release(start + kFlagOffset, kFlagSet);
  }

  CKTUNE_INLINE void collect(Accumulators<Config>& sums) const {
    while (load_acquire(start + kFlagOffset) != kFlagSet) {
    }
    __syncwarp();
    if (lane() == 0) *global_place<u64>(start + kFlagOffset) = 0;
    for_each_group(sums, [&](Sum* four, int mma, int group) { add_to(four, mma, group); });
  }
};

// Stream-K. Whether this warp now holds the whole sums.
template <class Config>
CKTUNE_INLINE bool reduce_stream_k(Accumulators<Config>& sums, const StreamK& stream, WorkItem item,
                                   u8* workspace, int warp) {
  if (!stream.finishes(item)) {
    const WorkspacePartials<Config> partials(workspace, blockIdx.x, warp);
    partials.write(sums);
    partials.publish();
    return false;
  }
  stream.for_each_peer(item, [&](u32 cluster) {
    WorkspacePartials<Config>(
        workspace, cluster * Config::kClusterBlocks + blockIdx.x % Config::kClusterBlocks, warp)
        .collect(sums);
  });
  return true;
}

}  // namespace hopper
