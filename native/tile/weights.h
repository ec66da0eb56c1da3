// Loading a B of quantised weights. They stay packed while they wait in registers, and are
// dequantised as they are written to shared memory. It has the interface of tile/operand.h.
#pragma once
#include "common/window.h"
#include "tile/dequantise.h"
#include "tile/line_map.h"
#include "tile/staging.h"

namespace tile {

#if defined(CKTUNE_QUANTISED_WEIGHTS)

// Matrices of [N, K] weights.
struct Weights {
  const u8* data;
  const Decoder::Scale* scales;
  const u8* zeros;  // Read only with kZeroPoints.
  i64 batch_bytes, scales_per_batch, scales_per_row;
};

CKTUNE_INLINE Weights weights_of_batch(Weights weights, u32 batch, i64) {
  weights.data += batch * weights.batch_bytes;
  weights.scales += batch * weights.scales_per_batch;
  if constexpr (kZeroPoints) weights.zeros += batch * weights.scales_per_batch;
  return weights;
}

// A thread's unit of work is up to 16 bytes of one row, which have one scale. It is smaller where
// the tile would otherwise leave threads idle.
template <int kExtent>
struct QuantisedOperand {
  using Tile = typename Staging<kExtent, true>::Tile;
  static constexpr int kPerByte = kSame<Weight, fp8> ? 1 : 2;
  static constexpr int kRowsPerScale = kSame<Weight, fp8> ? 128 : 1;
  static constexpr int kUnit =
      smaller(smaller(16 * kPerByte, kDepth),
              larger(kVector, power_of_two_below(kExtent* kDepth / kThreads)));
  static constexpr int kBytes = kExtent * kLineBytes;
  static constexpr int kAcross = kDepth / kUnit, kUnits = kExtent * kAcross;
  static constexpr int kPasses = ceil_div(kUnits, kThreads);
  static constexpr int kUnitDepth = 1, kPassWrites = kUnit / kVector;
  static constexpr int kTransfers = kPasses * (kPassWrites + 1);
  static_assert(kThreads % kAcross == 0 && kGroupSize % kUnit == 0);

  using Codes = Words<kVector / kPerByte>;  // Of one vector of the tile.

  struct Unit {
    Words<kUnit / kPerByte> codes;
    Decoder::Scale scale;
    u8 zero;
  };

  struct Staged {
    Unit at[kPasses][1];
  };

  Weights weights;
  LineMap map;
  i64 row_bytes;
  u32 first, lines, depth;
  u32 first_row;  // In memory. No other row of the tile comes before it.
  u32 offsets[kPasses], scale_offsets[kPasses];  // From that row's.

  CKTUNE_INLINE static bool suits_vectors(const Weights& weights, i64 ld, u32, const Window&) {
    return is_aligned(weights.data, 16) && ld % (16 * kPerByte) == 0 && ld < kLongestVectorLd;
  }

  CKTUNE_INLINE static u32 vector_steps(u32 depth, u32) { return depth / kDepth; }

  CKTUNE_INLINE QuantisedOperand(const Weights& weights, i64 ld, u32 size, u32 first,
                                 const LineMap& map, u32 depth)
      : weights(weights),
        map(map),
        row_bytes(ld / kPerByte),
        first(first),
        lines(smaller<u32>(size - first, kExtent)),
        depth(depth),
        first_row(map.at(first)) {
    CKTUNE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 row = row_of((thread_index() + pass * kThreads) / kAcross);
      offsets[pass] = (row - first_row) * u32(row_bytes);
      scale_offsets[pass] =
          (row / kRowsPerScale - first_row / kRowsPerScale) * u32(weights.scales_per_row);
    }
  }

  CKTUNE_INLINE QuantisedOperand(const Weights& weights, i64 ld, u32 size, u32 first, const Window&,
                                 u32 depth)
      : QuantisedOperand(weights, ld, size, first, LineMap{}, depth) {}

  // Lines past the edge repeat the last. They reach only sums that are never stored.
  CKTUNE_INLINE u32 row_of(u32 line) const { return map.at(first + smaller(line, lines - 1)); }

  // A kGroupSize of 0 stands for a whole row.
  CKTUNE_INLINE static u32 group_of(u32 k) { return kGroupSize ? k / larger(kGroupSize, 1) : 0; }

  CKTUNE_INLINE u8 zero_at(i64 row_start, u32 group) const {
    return kZeroPoints ? load_global<u8>(weights.zeros + row_start + group) : 8;
  }

  // A step past the end of K fetches the row's last unit again.
  CKTUNE_INLINE Unit load_vector(u32 step, int pass, int, bool) const {
    const u32 k = smaller(step * kDepth + thread_index() % kAcross * kUnit, depth - kUnit);
    const u8* codes = weights.data + first_row * row_bytes + (offsets[pass] + k / kPerByte);
    const i64 first_scale = first_row / kRowsPerScale * weights.scales_per_row;
    const u32 group = scale_offsets[pass] + group_of(k);
    return {load_global<Words<kUnit / kPerByte>>(codes),
            load_global<Decoder::Scale>(weights.scales + first_scale + group),
            zero_at(first_scale, group)};
  }

  CKTUNE_INLINE void load(Staged& staged, u32 step, bool wanted) const {
    CKTUNE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      staged.at[pass][0] = load_vector(step, pass, 0, wanted);
  }

  CKTUNE_INLINE static void write_part(Tile tile, const Staged& staged, int pass, int part) {
    if ((pass + 1) * kThreads > kUnits && thread_index() + pass * kThreads >= kUnits) return;
    const Unit& unit = staged.at[pass][0];
    const Codes codes = bit_cast<Pack<Codes, kPassWrites>>(unit.codes).at[part];
    const u32 line = thread_index() / kAcross,
              vector = thread_index() % kAcross * kPassWrites + part;
    store_shared(tile.below(pass * kThreads / kAcross).offset(line, 16 * vector),
                 Decoder(unit.scale, kZeroPoints ? unit.zero : 8).decode(codes));
  }

  CKTUNE_INLINE void write(Tile tile, const Staged& staged) const {
    CKTUNE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      CKTUNE_UNROLL
      for (int part = 0; part < kPassWrites; ++part) write_part(tile, staged, pass, part);
    }
  }

#if defined(CKTUNE_CDNA)
  CKTUNE_INLINE bool suits_direct_loads() const { return false; }
  CKTUNE_INLINE void load_directly(u32, u32, int, bool) const { __builtin_trap(); }
#endif

  // For the last part of K, and misaligned weights. It fills with zeros.
  CKTUNE_INLINE void copy_checked(Tile tile, u32 step, u32) const {
    Staging<kExtent, true>::write_elements(tile, [&](auto at) {
      const u32 k = step * kDepth + at.k, row = row_of(at.line);
      if (k >= depth) return Pack<Element, kVector>{};
      Pack<u8, sizeof(Codes)> bytes{};
      CKTUNE_UNROLL
      for (u32 i = 0; i < sizeof(Codes); ++i) {
        if (k + i * kPerByte < depth)
          bytes.at[i] = load_global<u8>(weights.data + row * row_bytes + k / kPerByte + i);
      }
      const i64 first_scale = row / kRowsPerScale * weights.scales_per_row;
      const Decoder decoder(load_global<Decoder::Scale>(weights.scales + first_scale + group_of(k)),
                            zero_at(first_scale, group_of(k)));
      return bit_cast<Pack<Element, kVector>>(decoder.decode(bit_cast<Codes>(bytes)));
    });
  }
};

#else

using Weights = const Element*;

CKTUNE_INLINE Weights weights_of_batch(Weights weights, u32 batch, i64 step) {
  return weights + batch * step;
}

#endif

}  // namespace tile
