// Loading one of a convolution's implicit operands. It has the interface of tile/operand.h.
#pragma once
#include "common/views.h"
#include "tile/staging.h"

#if defined(CKTUNE_CONVOLUTION)

namespace tile {

template <int kExtent, bool kKMajor, class Source>
struct Gathered : Staging<kExtent, kKMajor> {
  using Base = Staging<kExtent, kKMajor>;
  using Base::kAcross, Base::kDirect, Base::kPasses, Base::kUnitDepth, Base::kUnits, Base::place;
  using typename Base::Place, typename Base::Staged, typename Base::Tile, typename Base::Vector;

  using Line = typename Either<kKMajor, typename Source::Outer, typename Source::Inner>::Type;
  static constexpr bool kOneLine = !kKMajor && kThreads % kAcross == 0;

  Source view;
  u32 first, depth;
  Line lines[kOneLine ? 1 : kPasses];

  // A vector must not span two taps.
  CKTUNE_INLINE static bool suits_vectors(const Element* data, i64 ld, u32 size,
                                          const Window& window) {
    return is_aligned(data, 16) &&
           (ld | window.channels.value | (kKMajor ? 0 : size)) % kVector == 0;
  }

  // Loads are predicated for the padding anyway, so the last part of K needs no other way.
  CKTUNE_INLINE static u32 vector_steps(u32 depth, u32) { return ceil_div<u32>(depth, kDepth); }

  CKTUNE_INLINE Gathered(const Element* data, i64 ld, u32 size, u32 first, const Window& window,
                         u32 depth)
      : view{{data, ld, size, window}}, first(first), depth(depth) {
    // Lines past the edge repeat the last. They reach only sums that are never stored.
    const u32 last = size - smaller<u32>(size, kKMajor ? 1 : kVector);
    CKTUNE_UNROLL
    for (int pass = 0; pass < (kOneLine ? 1 : kPasses); ++pass)
      lines[pass] = line(smaller(first + place_in(pass).line, last));
  }

  CKTUNE_INLINE static Place place_in(int pass) {
    const u32 unit = thread_index() + pass * kThreads;
    return place(kUnits % kThreads ? smaller<u32>(unit, kUnits - 1) : unit, kUnitDepth);
  }

  CKTUNE_INLINE Line line(u32 number) const {
    if constexpr (kKMajor) {
      return view.outer(number);
    } else {
      return view.inner(number);
    }
  }

  CKTUNE_INLINE Address address(const Line& line, u32 k) const {
    Address found;
    if constexpr (kKMajor) {
      found = view.at(line, view.inner(k));
    } else {
      found = view.at(view.outer(k), line);
    }
    return {found.pointer, found.inside && k < depth};
  }

  // Where K is contiguous all passes have the same K, so its tap is decoded once.
  CKTUNE_INLINE Address address(u32 step, int pass, int d) const {
    const u32 k = kKMajor ? place(thread_index(), 1).k : place_in(pass).k + d;
    return address(lines[kOneLine ? 0 : pass], step * kDepth + k);
  }

  CKTUNE_INLINE Vector load_vector(u32 step, int pass, int d, bool wanted) const {
    const Address from = address(step, pass, d);
    return load_or_zeros(from.pointer, from.inside && wanted);
  }

#if defined(CKTUNE_CDNA)
  // Direct loads need one buffer descriptor for the whole wave, which a window does not have.
  CKTUNE_INLINE bool suits_direct_loads() const { return false; }
  CKTUNE_INLINE void load_directly(u32, u32, int, bool) const { __builtin_trap(); }
#else
  CKTUNE_INLINE void copy(Tile tile, u32 step, int pass, u32 end_k) const {
    if (!Base::has_unit(pass)) return;
    const Address from = address(step, pass, 0);
    copy_or_zeros(Base::destination(tile, pass, 0), from.pointer,
                  from.inside && step * kDepth < end_k);
  }
#endif

  CKTUNE_INLINE void load(Staged& staged, u32 step, bool wanted) const {
    staged.step = step;
    CKTUNE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      CKTUNE_UNROLL
      for (int d = 0; d < (kDirect ? 0 : kUnitDepth); ++d)
        staged.at[pass][d] = load_vector(step, pass, d, wanted);
    }
  }

  CKTUNE_INLINE void write(Tile tile, const Staged& staged) const {
    Base::write(tile, staged, [&](u32 to, int pass) {
      const Address from = address(staged.step, pass, 0);
      copy_or_zeros(to, from.pointer, from.inside);
    });
  }

  CKTUNE_INLINE void copy_checked(Tile tile, u32 step, u32) const {
    Base::write_elements(tile, [&](Place at) {
      Pack<Element, kVector> elements{};
      CKTUNE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        const u32 number = first + at.line + (kKMajor ? 0 : i);
        const Address from = address(line(number), step * kDepth + at.k + (kKMajor ? i : 0));
        if (from.inside && number < view.size) elements.at[i] = load_global<Element>(from.pointer);
      }
      return elements;
    });
  }
};

}  // namespace tile

#endif
