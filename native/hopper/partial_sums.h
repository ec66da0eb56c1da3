// Joining the sums that several blocks made for one tile. They stay in the accumulators' type and
// are added in a fixed order, so a result is rounded once, and is the same in every launch.
#pragma once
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

  CKTUNE_INLINE void send(int owner, u32 to, const Sum* four) const {
    send_to_block(first_rank + owner * kMulticastBlocks, to, four, landed);
  }
};

// For small tiles. Each block owns a run of every thread's groups, and stores them from registers.
struct SumByGroup : ClusterExchange {
  static constexpr int kRun = ceil_div(kGroups, kSplitK);
  static constexpr int kGroupBytes = kTileWarps * kWarpGroupBytes;
  static constexpr int kBytes = kSplitK * kRun * kGroupBytes;

  CKTUNE_INLINE int owned() const { return max(0, min(kRun, kGroups - slice * kRun)); }
  CKTUNE_INLINE u32 incoming_bytes() const { return owned() * (kSplitK - 1) * kGroupBytes; }

  CKTUNE_INLINE u32 slot(int from, int place) const {
    return partials + (from * kRun + place) * kGroupBytes + threadIdx.x * 16;
  }

  CKTUNE_INLINE void store(Accumulators& sums, const Scaling& scaling) const {
    for_each_group(sums, [&](Sum* four, int band, int group) {
      const int index = band * kBandGroups + group, owner = index / kRun;
      if (owner == slice) {
        store_shared(slot(slice, index % kRun), four);
      } else {
        send(owner, slot(slice, index % kRun), four);
      }
    });
    const DirectStore direct(scaling.c, scaling.extent, scaling.origin);
    landed.wait_for_cluster(0);
#pragma unroll 2
    for (int place = 0; place < owned(); ++place) {
      Sum parts[kSplitK][4], total[4] = {};
      CKTUNE_UNROLL
      for (int from = 0; from < kSplitK; ++from) load_shared(parts[from], slot(from, place));
      CKTUNE_UNROLL
      for (int from = 0; from < kSplitK; ++from) add(total, parts[from]);
      const int index = slice * kRun + place;
      recompute_nans(total, scaling.extent, scaling.origin, index / kBandGroups,
                     index % kBandGroups);
      scaling.apply(total, index / kBandGroups, index % kBandGroups);
      direct.store(total, index / kBandGroups, index % kBandGroups);
    }
  }
};

// For large tiles. Each block owns a run of the warps, which end up with whole sums in their
// accumulators, and so can take the staged epilogue.
struct SumByWarp : ClusterExchange {
  static constexpr int kRun = ceil_div(kTileWarps, kSplitK);
  static constexpr int kWarpBytes = kGroups * kWarpGroupBytes;
  static constexpr int kBytes = kRun * (kSplitK - 1) * kWarpBytes;

  CKTUNE_INLINE int owned() const { return max(0, min(kRun, kTileWarps - slice * kRun)); }
  CKTUNE_INLINE u32 incoming_bytes() const { return owned() * (kSplitK - 1) * kWarpBytes; }

  CKTUNE_INLINE u32 slot(int warp, int sender, int band, int group) const {
    return partials + (sender * kRun + warp % kRun) * kWarpBytes +
           (group * kBands + band) * kWarpGroupBytes + lane() * 16;
  }

  // Whether this warp now holds the whole sums.
  CKTUNE_INLINE bool gather(Accumulators& sums, int warp) const {
    if (const int owner = warp / kRun; owner != slice) {
      for_each_group(sums, [&](Sum* four, int band, int group) {
        send(owner, slot(warp, slice - (slice > owner), band, group), four);
      });
      return false;
    }
    landed.wait_for_cluster(0);
    CKTUNE_NO_UNROLL
    for (int sender = 0; sender < kSplitK - 1; ++sender) {
      for_each_group(sums, [&](Sum* four, int band, int group) {
        Sum part[4];
        load_shared(part, slot(warp, sender, band, group));
        add(four, part);
      });
    }
    return true;
  }
};

// One warp's sums in the workspace, in the order of its registers, and then a line for a flag.
struct ParkedSums {
  static constexpr int kFlagOffset = kGroups * kWarpGroupBytes, kBytes = kFlagOffset + 128;

  u8* start;

  CKTUNE_INLINE ParkedSums(u8* workspace, u32 block, int warp)
      : start(workspace + (u64{block} * kTileWarps + warp) * kBytes) {}

  CKTUNE_INLINE u8* slot(int band, int group) const {
    return start + (group * kBands + band) * kWarpGroupBytes + lane() * 16;
  }

  CKTUNE_INLINE void write(Accumulators& sums) const {
    for_each_group(sums,
                   [&](Sum* four, int band, int group) { store_to_l2(slot(band, group), four); });
  }

  CKTUNE_INLINE void add_to(Sum* four, int band, int group) const {
    Sum part[4];
    load_from_l2(part, slot(band, group));
    add(four, part);
  }

  CKTUNE_INLINE void publish() const {
    __syncwarp();
    if (lane() == 0) store_release(start + kFlagOffset, kRaised);
  }

  CKTUNE_INLINE void collect(Accumulators& sums) const {
    while (load_acquire(start + kFlagOffset) != kRaised) {
    }
    __syncwarp();
    if (lane() == 0) *global_place<u64>(start + kFlagOffset) = 0;
    for_each_group(sums, [&](Sum* four, int band, int group) { add_to(four, band, group); });
  }
};

// Stream-K. Whether this warp now holds the whole sums.
CKTUNE_INLINE bool join_stream(Accumulators& sums, const StreamK& stream, Piece piece,
                               u8* workspace, int warp) {
  if (!stream.finishes(piece)) {
    const ParkedSums parked(workspace, blockIdx.x, warp);
    parked.write(sums);
    parked.publish();
    return false;
  }
  stream.for_each_helper(piece, [&](u32 cluster) {
    ParkedSums(workspace, cluster * kClusterBlocks + blockIdx.x % kClusterBlocks, warp)
        .collect(sums);
  });
  return true;
}

#if CKTUNE_SPLIT_IN_MEMORY
// The second pass of a split that no cluster holds. A block adds one group of one warpgroup.
CKTUNE_KERNEL add_slices(u8* workspace, const __grid_constant__ Output c,
                         const __grid_constant__ Extent extent) {
  const u32 index = blockIdx.x % kGroups, band = index % kBands, group = index / kBands;
  const u32 consumer = blockIdx.x / kGroups % kTileConsumers, warp = threadIdx.x / 32;
  const u32 block = blockIdx.x / (kGroups * kTileConsumers);
  const Schedule work(extent, block);
  const Tile tile = work.tile(work.cluster);
  const Part part(consumer);
  const WarpOrigin origin{tile.batch, int(tile.row + 64 * part.band + 16 * warp),
                          tile.column + part.column};
  if constexpr (kDependentLaunch) release_next_kernel(), wait_for_previous_kernel();

  Sum total[4] = {};
#pragma unroll 16
  for (u32 slice = 0; slice < kSplitK; ++slice) {
    ParkedSums(workspace, slice * work.units * kClusterBlocks + block, 4 * consumer + warp)
        .add_to(total, band, group);
  }
  recompute_nans(total, extent, origin, band, group);
  Scaling{c, extent, origin, c.factor()}.apply(total, band, group);
  DirectStore(c, extent, origin).store(total, band, group);
}
CKTUNE_EXPORT(add_slices)
#endif

}  // namespace hopper
