// One operand's tile in shared memory. Whatever the operand's layout, K is contiguous here, other
// than in an UntransposedTile. The type owns the swizzle.
#pragma once
#include "common/memory.h"

namespace tile {

constexpr int kLineBytes = kDepth * sizeof(Element);
constexpr int kVector = 16 / sizeof(Element);  // Elements in the widest load.
static_assert(kLineBytes >= 16 && (kLineBytes & (kLineBytes - 1)) == 0);

// From any tile whose lines are made of whole 16-byte chunks.
template <int kBytes, class Tile>
CKTUNE_INLINE Words<kBytes> read_chunks(const Tile& tile, u32 line, u32 byte) {
  if constexpr (kBytes <= 16) {
    return load_shared<Words<kBytes>>(tile.offset(line, byte));
  } else {
    Pack<Words<16>, kBytes / 16> chunks;
    CKTUNE_UNROLL
    for (int i = 0; i < kBytes / 16; ++i) chunks.at[i] = read_chunks<16>(tile, line, byte + 16 * i);
    return bit_cast<Words<kBytes>>(chunks);
  }
}

// The banks span 128 bytes. XORing a line's 16-byte chunks with its number lets eight lines be
// read at one K without a conflict. A transposed operand is written kVector lines apart, so for it
// the higher bits of the number join in.
template <bool kTransposed>
struct SharedTile {
  u32 start;
  u32 first_line = 0;

  // The tile from a later line on. Where the swizzle repeats, the step becomes an instruction's
  // immediate offset, and every such line shares one address register.
  CKTUNE_INLINE SharedTile below(u32 lines) const {
    if (kTransposed || lines % 8) return {start, first_line + lines};
    return {start + lines * kLineBytes, first_line};
  }

  CKTUNE_INLINE u32 offset(u32 line, u32 byte) const {
    constexpr u32 kChunks = smaller(kLineBytes, 128) / 16;
    line += first_line;
    const u32 key = line / (8 / kChunks) ^ (kTransposed ? line / larger(kVector, 8) : 0);
    return start + (line * kLineBytes + (byte ^ key % kChunks * 16));
  }

  template <int kBytes>
  CKTUNE_INLINE Words<kBytes> read(u32 line, u32 byte) const {
    return read_chunks<kBytes>(*this, line, byte);
  }
};

// A 16-bit operand whose K is not contiguous, as it lies in global memory: kExtent elements for
// each K. cp.async cannot transpose, so ldmatrix does. The swizzle is that of a SharedTile.
template <int kExtent>
struct UntransposedTile {
  static constexpr u32 kPitch = kExtent * sizeof(Element);

  u32 start;
  u32 first_line = 0;

  CKTUNE_INLINE UntransposedTile below(u32 lines) const { return {start, first_line + lines}; }

  // The tile from a later K on, which must be a multiple of eight.
  CKTUNE_INLINE UntransposedTile from_k(u32 k) const { return {start + k * kPitch, first_line}; }

  CKTUNE_INLINE u32 offset(u32 line, u32 byte) const {
    constexpr u32 kChunks = kPitch % 128 == 0 ? 8 : kPitch % 64 == 0 ? 4 : 2;
    const u32 k = byte / sizeof(Element), key = k / (8 / kChunks) % kChunks;
    return start + (k * kPitch + ((first_line + line) * u32(sizeof(Element)) ^ key * 16));
  }
};

// CDNA's banks, and the lanes that share them, depend on the chip and the instruction. So there
// cktune/kernels/tile/banks.py chooses the swizzle: kMasks has four bits for each bit of a line's
// number, which that bit XORs into the numbers of the line's chunks.
template <u32 kMasks>
struct SwizzledTile {
  u32 start;
  u32 first_line = 0;

  CKTUNE_INLINE SwizzledTile below(u32 lines) const {
    constexpr u32 kPeriod = kMasks ? 2 << (31 - __builtin_clz(kMasks | 1)) / 4 : 1;
    return {start + lines / kPeriod * kPeriod * kLineBytes, first_line + lines % kPeriod};
  }

  CKTUNE_INLINE u32 offset(u32 line, u32 byte) const {
    line += first_line;
    CKTUNE_UNROLL
    for (int bit = 0; bit < 7; ++bit) byte ^= (line >> bit & 1) * (kMasks >> 4 * bit & 15) * 16;
    return start + (line * kLineBytes + byte);
  }

  template <int kBytes>
  CKTUNE_INLINE Words<kBytes> read(u32 line, u32 byte) const {
    return read_chunks<kBytes>(*this, line, byte);
  }
};

}  // namespace tile
