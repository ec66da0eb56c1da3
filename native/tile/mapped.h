// Loading an operand whose lines are picked from a matrix by a LineMap: an expert's tokens, or the
// two halves of its first weights. It differs from tile/operand.h only in where its lines are.
#pragma once
#include "tile/line_map.h"
#include "tile/operand.h"

#if defined(CKTUNE_EXPERT_LAYER)

namespace tile {

// Offsets count from the start of the matrix, which must be under 4 GiB.
template <int kExtent, bool kKMajor>
struct MappedOperand : Operand<kExtent, kKMajor, true> {
  using Base = Operand<kExtent, kKMajor, true>;
  using Base::corner, Base::ld, Base::lines, Base::offsets;
  using Base::kPasses, Base::kUnitDepth, Base::kUnits, Base::place;
  using typename Base::Place, typename Base::Tile;
  static_assert(kGateRun == kVector, "A vector must not span both halves.");

  LineMap map;
  u32 first;

  // `size` and `first` count the product's lines, and not the matrix's.
  CKTUNE_INLINE MappedOperand(const Element* matrix, i64 ld, u32 size, u32 first,
                              const LineMap& map, u32 depth)
      : Base(matrix, ld, size - first, 0, Window{}, depth), map(map), first(first) {
    CKTUNE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const Place at =
          place(smaller<u32>(thread_index() + pass * kThreads, kUnits - 1), kUnitDepth);
      // Where vectors do not suit, last_line() may have wrapped round, and no offset is used.
      const u32 line = map.at(first + smaller(at.line, smaller(this->last_line(), lines - 1)));
      offsets[pass] = (kKMajor ? line * u32(ld) + at.k : at.k * u32(ld) + line) * sizeof(Element);
    }
  }

  CKTUNE_INLINE MappedOperand(const Element* matrix, i64 ld, u32 size, u32 first, const Window&,
                              u32 depth)
      : MappedOperand(matrix, ld, size, first, LineMap{}, depth) {}

#if defined(CKTUNE_CDNA)
  CKTUNE_INLINE void load_directly(u32 to, u32 step, int pass, bool wanted) const {
    const Place at = place(thread_index() + pass * kThreads, 1);
    const u32 byte = at.k * sizeof(Element), swizzled = Tile{0}.offset(at.line, byte) % kLineBytes;
    direct_load(to + pass * kThreads * 16, corner + i64{step} * kDepth,
                offsets[pass] - byte + swizzled, wanted);
  }
#endif

  CKTUNE_INLINE void copy_checked(Tile tile, u32 step, u32 depth) const {
    Base::write_elements(tile, [&](Place at) {
      const i64 k = step * kDepth + at.k;
      if (at.line >= lines || k >= depth) return Pack<Element, kVector>{};
      const u32 line = map.at(first + at.line);
      if constexpr (kKMajor) return load_up_to(corner + line * ld + k, depth - k);
      const u32 left_in_half = map.half - LineMap::place_in_half(first + at.line);
      return load_up_to(corner + k * ld + line, map.half ? left_in_half : lines - at.line);
    });
  }
};

}  // namespace tile

#endif
