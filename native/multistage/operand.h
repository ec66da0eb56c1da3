// One operand's way from global memory into a stage of shared memory, at any alignment.
#pragma once
#include "multistage/copies.h"
#include "multistage/skewed.h"
#include "multistage/spread.h"

namespace multistage {

struct Input {
  const Element* data;
  i64 ld, batch_step, bytes;
};

// A tile of kExtent rows of A, or columns of B, by kDepth. A line is contiguous in memory, and runs
// along K if the tile is K-major. Each line is padded, which staggers the lines across the banks.
template <int kExtent, bool kKMajor_>
struct SharedTile {
  static constexpr bool kKMajor = kKMajor_;
  static constexpr int kLines = kKMajor ? kExtent : kDepth;
  static constexpr int kLineBytes = (kKMajor ? kDepth : kExtent) * sizeof(Element);
  // A matrix instruction reads 32-bit elements from four lines of eight at once.
  static constexpr bool kWidelyPadded = sizeof(Element) == 4 && !CKTUNE_FMA && !kKMajor;
  static constexpr int kPitch = kLineBytes + (kWidelyPadded ? 32 : 16);
  static constexpr int kBytes = kLines * kPitch;

  u32 start;

  // `index` is a row of A or a column of B.
  CKTUNE_INLINE u32 at(u32 index, u32 k) const {
    return start + (kKMajor ? index : k) * kPitch + (kKMajor ? k : index) * u32(sizeof(Element));
  }

  // The elements from one byte of K on, which is how AMD's matrix instructions take them.
  template <int kCount>
  CKTUNE_INLINE Words<kCount> read(u32 index, u32 byte) const {
    constexpr int kPiece = kKMajor ? smaller(kCount, 16) : sizeof(Element);
    using Piece = Pack<Element, kPiece / sizeof(Element)>;
    Pack<Piece, kCount / kPiece> pieces;
    CKTUNE_UNROLL
    for (int i = 0; i < kCount / kPiece; ++i) {
      pieces.at[i] = load_shared<Piece>(at(index, (byte + i * kPiece) / sizeof(Element)));
    }
    return bit_cast<Words<kCount>>(pieces);
  }
};

// What lies past the end of K is copied as zeros. What lies past the end of M or N is not copied at
// all: it reaches only sums that are never stored.
template <int kExtent, bool kKMajor, int kOtherExtent>
class Operand {
 public:
  // A large FMA tile reads a few values for each K, which needs both operands along M and N.
  static constexpr bool kTransposed = kKMajor && kTransposingCopies;
  // Every block reads the same few lines of the narrow operand, or of both if K is short. L1 saves
  // them from queueing at L2 for those. It would slow an operand that is streamed.
  static constexpr bool kThroughL1 =
      kSplitK == 1 && (kExtent < kOtherExtent || kDepth * sizeof(Element) <= 64);
  using Tile = SharedTile<kExtent, kKMajor && !kTransposed>;

  // The tile's first row or column is `first`, of `size`.
  CKTUNE_INLINE Operand(Input input, u32 batch, u32 size, u32 first)
      : whole_(input.data, input.bytes),
        corner_(reinterpret_cast<const u8*>(input.data + batch * input.batch_step +
                                            (kKMajor ? first * input.ld : first))),
        pitch_(input.ld * sizeof(Element)),
        extent_(smaller<u32>(size - first, kExtent)),
        low_bits_((reinterpret_cast<u64>(corner_) | (kKMajor && size == 1 ? 0 : pitch_)) % 16) {}

  // Starts to copy the step that begins at `k`, of `depth` in all.
  CKTUNE_INLINE void copy(Tile tile, u32 k, u32 depth) const {
    const Region region = region_at(k, depth);
    if constexpr (kTransposed) {
      copy_units<4, 8>(tile, region);  // Eight lanes to a line leave no bank conflict.
    } else if (low_bits_ == 0) {
      copy_units<16, kThreads>(tile, region);
    } else if (is_skewed()) {
      if (kKMajor) mark_stale_words(tile, region);
      skewed_lines(tile, region).copy(kKMajor ? region.lines : kLines);
    } else if (!CKTUNE_FMA && is_whole(region)) {
      copy_whole_words(tile, region.start);
    } else {
      copy_words(tile, region);
    }
  }

  // For a step whose copies have landed. Returns whether it changed the tile, alike in all threads.
  CKTUNE_INLINE bool realign(Tile tile, u32 k, u32 depth) const {
    if (is_skewed()) skewed_lines(tile, region_at(k, depth)).realign();
    return is_skewed();
  }

  CKTUNE_INLINE void prefetch(u32 k, u32 depth) const {
    constexpr int kUnit = 64, kAlong = ceil_div(kLineBytes, kUnit);
    const Region region = region_at(k, depth);
    CKTUNE_NO_UNROLL
    for (u32 unit = thread_index(); unit < region.lines * kAlong; unit += kThreads) {
      const u32 line = unit / kAlong, byte = unit % kAlong * kUnit;
      if (byte < region.line_bytes) prefetch_to_l2(region.start + line * pitch_ + byte);
    }
  }

 private:
  static constexpr int kLines = kKMajor ? kExtent : kDepth;
  static constexpr int kLineBytes = (kKMajor ? kDepth : kExtent) * sizeof(Element);

  // The part of one step's tile that is inside the matrix.
  struct Region {
    const u8* start;
    u32 lines, line_bytes;

    CKTUNE_INLINE bool is_needed(u32 line, u32 byte) const {
      return kKMajor ? line < lines : byte < line_bytes;
    }

    // Of a unit that is needed.
    template <int kUnit>
    CKTUNE_INLINE u32 bytes_inside(u32 line, u32 byte) const {
      if (kKMajor ? byte >= line_bytes : line >= lines) return 0;
      return kUnit == sizeof(Element) ? kUnit : smaller<u32>(line_bytes - byte, kUnit);
    }
  };

  CKTUNE_INLINE static bool is_whole(const Region& region) {
    return region.lines == kLines && region.line_bytes == kLineBytes;
  }

  CKTUNE_INLINE bool is_skewed() const { return sizeof(Element) < 4 && low_bits_ % 4; }

  CKTUNE_INLINE SkewedLines<kLines, kLineBytes> skewed_lines(Tile tile,
                                                             const Region& region) const {
    return {tile.start, region.start, unhoisted(pitch_), region.lines, region.line_bytes, whole_};
  }

  CKTUNE_INLINE Region region_at(u32 k, u32 depth) const {
    const u32 left = smaller<u32>(depth - k, kDepth), size = sizeof(Element);
    if constexpr (kKMajor) return {corner_ + u64{k} * size, extent_, left * size};
    return {corner_ + k * pitch_, left, extent_ * size};
  }

  CKTUNE_INLINE static u32 place(Tile tile, u32 line, u32 byte) {
    if constexpr (kTransposed) return tile.at(line, byte / sizeof(Element));
    return tile.start + line * Tile::kPitch + byte;
  }

  // The main path, unrolled. At most kMostAlong neighbouring threads take one line.
  template <int kUnit, int kMostAlong>
  CKTUNE_INLINE void copy_units(Tile tile, const Region& region) const {
    // With constant bounds the compiler drops every check.
    if (is_whole(region)) {
      copy_units_within<kUnit, kMostAlong>(tile, {region.start, kLines, kLineBytes});
    } else {
      copy_units_within<kUnit, kMostAlong>(tile, region);
    }
  }

  template <int kUnit, int kMostAlong>
  CKTUNE_INLINE void copy_units_within(Tile tile, const Region& region) const {
    constexpr int kAlong = smaller(kLineBytes / kUnit, kMostAlong), kDown = kThreads / kAlong;
    const u32 first_line = thread_index() / kAlong % kDown;
    const u32 first_byte = thread_index() % kAlong * kUnit;
    if (kDown > kLines && first_line >= kLines) return;
    const u8* from = region.start + first_line * pitch_ + first_byte;
    const u32 first_place = place(tile, first_line, first_byte);
    CKTUNE_UNROLL
    for (int down = 0; down < kLines; down += kDown, from += kDown * pitch_) {
      CKTUNE_UNROLL
      for (int along = 0; along < kLineBytes; along += kAlong * kUnit) {
        const u32 line = first_line + down, byte = first_byte + along;
        const u32 to = first_place + place({0}, down, along);
        if (region.is_needed(line, byte)) {
          copy_async<kUnit, kThroughL1>(to, from + along,
                                        region.template bytes_inside<kUnit>(line, byte));
        } else {
          leave_stale<kUnit>(to);
        }
      }
    }
  }

  // For a whole tile whose lines start on words. Unrolled in full, its addresses would spill.
  CKTUNE_INLINE void copy_whole_words(Tile tile, const u8* start) const {
    constexpr int kAlong = smaller(kLineBytes / 4, kThreads), kDown = kThreads / kAlong;
    constexpr int kBatch = smaller(4, ceil_div(kLines, kDown));
    const u32 first_line = thread_index() / kAlong, first_byte = thread_index() % kAlong * 4;
    const u8* from = start + first_line * pitch_ + first_byte;
    CKTUNE_NO_UNROLL
    for (u32 line = first_line; line < kLines; line += kBatch * kDown) {
      CKTUNE_UNROLL
      for (int i = 0; i < kBatch; ++i, from += kDown * pitch_) {
        CKTUNE_UNROLL
        for (int along = 0; along < kLineBytes; along += 4 * kAlong) {
          copy_async<4>(place(tile, line + i * kDown, first_byte + along), from + along, 4);
        }
      }
    }
  }

  // For other lines that start on words. It is a loop over batches, so that it costs
  // the main path few registers. As few threads lie along a line as its length needs.
  CKTUNE_INLINE void copy_words(Tile tile, const Region& region) const {
    constexpr int kMostAlong = smaller(kLineBytes / 4, kThreads);
    constexpr int kBatch = smaller(8, ceil_div(kLines * kMostAlong, kThreads));
    const u32 lines = kKMajor ? region.lines : kLines;
    const u32 line_bytes = kKMajor ? kLineBytes : region.line_bytes;
    const Spread spread = spread_threads<kMostAlong>(ceil_div(line_bytes, 4u));
    const i64 step = spread.down * pitch_;
    mark_stale_words(tile, region);
    CKTUNE_NO_UNROLL
    for (u32 byte = 4 * spread.position; byte < line_bytes; byte += 4 * kThreads) {
      const u8* from = region.start + spread.line * pitch_ + byte;
      CKTUNE_NO_UNROLL
      for (u32 first = spread.line; first < lines; first += kBatch * spread.down) {
        CKTUNE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const u32 line = first + i * spread.down;
          if (line >= lines) continue;
          copy_async<4>(place(tile, line, byte), from + i * step,
                        region.template bytes_inside<4>(line, byte));
        }
        from += kBatch * step;
      }
    }
  }

  CKTUNE_INLINE static void mark_stale_words(Tile tile, const Region& region) {
#if defined(CKTUNE_EMULATOR)
    for (u32 word = thread_index(); word < kLines * kLineBytes / 4; word += kThreads) {
      const u32 line = 4 * word / kLineBytes, byte = 4 * word % kLineBytes;
      if (!region.is_needed(line, byte)) leave_stale<4>(place(tile, line, byte));
    }
#endif
  }

  WholeVectors whole_;
  const u8* corner_;
  i64 pitch_;
  u32 extent_;    // How many of the tile's rows or columns are inside the matrix.
  u32 low_bits_;  // Zero if every line is aligned to 16 bytes.
};

using OperandA = Operand<kRows, kARowMajor, kColumns>;
using OperandB = Operand<kColumns, !kBRowMajor, kRows>;

// Where a wave works. The waves along K take a step's slices in turn.
struct WavePlace {
  static constexpr int kHeight = kRows / kWavesM, kWidth = kColumns / kWavesN;

  u32 lane = thread_index() % kWaveSize;
  u32 column = thread_index() / kWaveSize % kWavesN * kWidth;
  u32 row = thread_index() / (kWaveSize * kWavesN) % kWavesM * kHeight;
  u32 layer = thread_index() / (kWaveSize * kWavesN * kWavesM);
};

}  // namespace multistage
