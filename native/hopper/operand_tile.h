// One operand's tile in a pipeline stage. The type owns the swizzled layout, so the TMA loads
// and the wgmma descriptors cannot disagree about it.
#pragma once
#include "hopper/im2col.h"

namespace hopper {

// Where a stage's slabs lie along K.
struct Depth {
  int first, slab_step;
};

// A stage is slabs, each 128 bytes deep in K and made of 128-byte lines:
//   K-major:  one box, a line for each of the kExtent rows or columns;
//   MN-major: a box for each 128 bytes of the extent, a line for each K. Not for 8-bit types.
// kMulticast blocks need the same tile. Each loads its part of every box and multicasts it. Parts
// are whole swizzles of 8 lines, so the last may move back over its neighbour.
template <class Element, int kExtent, int kDepth, bool kKMajor, int kMulticast, bool kIsA>
struct OperandTile {
  static constexpr int kLineBytes = 128;
  static constexpr int kLineElements = kLineBytes / sizeof(Element);
  static constexpr int kBoxes = kKMajor ? 1 : kExtent / kLineElements;
  static constexpr int kBoxLines = kKMajor ? kExtent : kLineElements;
  static constexpr int kBoxBytes = kBoxLines * kLineBytes;
  static constexpr int kPartLines = 8 * ceil_div(kBoxLines, 8 * kMulticast);
  static constexpr int kSlabBytes = kExtent * kLineBytes;
  static constexpr int kBytes = kSlabBytes * (kDepth / kLineElements);

  static_assert(kDepth % kLineElements == 0);
  static_assert(kKMajor || (kLineElements <= 64 && kExtent % 64 == 0));
  static_assert(kBoxLines % 8 == 0 && (kMulticast - 1) * kPartLines < kBoxLines);

  const TensorMap& map;
  int multicast_index;     // This block's position among those that share the tile.
  u16 multicast_mask = 0;  // Their cluster ranks.

  template <class Visit>
  CKTUNE_INLINE void for_each_part(int origin, Depth k, int batch, Visit visit) const {
    int line = kMulticast > 1 ? multicast_index * kPartLines : 0;
    if constexpr (kBoxLines % kPartLines) line = smaller(line, kBoxLines - kPartLines);
    CKTUNE_UNROLL
    for (int slab = 0; slab < kDepth / kLineElements; ++slab) {
      CKTUNE_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        const int depth = k.first + slab * k.slab_step;
        visit(slab * kSlabBytes + box * kBoxBytes + line * kLineBytes,
              kKMajor ? Coordinates{depth, origin + line, batch}
                      : Coordinates{origin + box * kLineElements, depth + line, batch});
      }
    }
  }

  CKTUNE_INLINE void load(u32 tile, int origin, int k, int batch, const Window& window,
                          Barrier landed) const {
    load(tile, origin, Depth{k, kLineElements}, batch, window, landed);
  }

  CKTUNE_INLINE void load(u32 tile, int origin, Depth k, int batch, const Window& window,
                          Barrier landed) const {
    for_each_part(origin, k, batch, [&](int offset, Coordinates at) {
#if defined(CKTUNE_CONVOLUTION)
      if constexpr (kIsA == kARowMajor) {
        return tma_im2col<kRank, (kMulticast > 1)>(tile + offset, map, locate_in_window(window, at),
                                                   landed, multicast_mask);
      } else if constexpr (!kIsA) {
        at = locate_in_filters(window, at);
      }
#endif
      if constexpr (kMulticast > 1) {
        tma_multicast(tile + offset, map, at, landed, multicast_mask);
      } else {
        tma_load(tile + offset, map, at, landed);
      }
    });
  }

  CKTUNE_INLINE void prefetch(int origin, int k, int batch) const {
    for_each_part(origin, {k, kLineElements}, batch,
                  [&](int, Coordinates at) { tma_prefetch(map, at); });
  }

  // The wgmma descriptor of the tile at a shared address that is a multiple of 1024.
  CKTUNE_INLINE static u64 descriptor(u32 tile) {
    constexpr u64 kSwizzle128 = 1;
    constexpr u64 kEightLines = 8 * kLineBytes / 16;
    constexpr u64 kNextBox = kKMajor ? 1 : kBoxBytes / 16;
    return kSwizzle128 << 62 | kEightLines << 32 | kNextBox << 16 | (tile & 0x3ffff) / 16;
  }

  // What to add to a descriptor to move `mma` times 64 along the extent, and `step` wgmmas in K.
  CKTUNE_INLINE static constexpr u32 advance(int mma, int step) {
    const int within_slab = step % 4 * (kKMajor ? 32 : 16 * kLineBytes);
    return (step / 4 * kSlabBytes + mma * 64 * kLineBytes + within_slab) / 16;
  }
};

}  // namespace hopper
