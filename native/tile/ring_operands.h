// How the ring of stages copies an operand into shared memory, and reads its fragments from there.
//
// With a contiguous K, a thread keeps one address of each kind and derives the others from it as it
// goes. That leaves it the registers for 192 sums.
#pragma once
#include "tile/pipelines.h"

#if !defined(CKTUNE_AMD)

namespace tile {

// Copies any operand: each pass of a step in order, and then advance(). From `end_k` on it writes
// zeros.
template <class AnyOperand>
struct Copier {
  const AnyOperand& operand;
  u32 step, end_k;

  CKTUNE_INLINE Copier(const AnyOperand& operand, u32 step, u32 end_k)
      : operand(operand), step(step), end_k(end_k) {}

  CKTUNE_INLINE void copy(u32 tile, int pass) { operand.copy({tile}, step, pass, end_k); }
  CKTUNE_INLINE void advance() { ++step; }
};

// A matrix with a contiguous K. Lines past its edge are zeros too, so the passes are evenly spaced.
template <int kExtent, bool kPadded>
struct Copier<Operand<kExtent, true, kPadded>> {
  using Matrix = Operand<kExtent, true, kPadded>;
  static constexpr int kPassLines = kThreads / Matrix::kAcross;

  const u8* from;
  u32 pass_bytes;
  u32 to;                      // Within a tile, for the first pass.
  int lines_left, depth_left;  // From the first pass's vector on.

  CKTUNE_INLINE Copier(const Matrix& matrix, u32 step, u32 end_k) {
    const auto first = Matrix::place(fresh_thread_index(), 1);
    const u32 k = step * kDepth + first.k;
    from = reinterpret_cast<const u8*>(matrix.corner + first.line * matrix.ld + k);
    pass_bytes = kPassLines * matrix.ld * sizeof(Element);
    to = kept_in_register(SharedTile<false>{0}.offset(first.line, first.k * sizeof(Element)));
    depth_left = end_k - k;
    lines_left = depth_left > 0 ? matrix.lines - first.line : 0;
  }

  CKTUNE_INLINE void copy(u32 tile, int pass) {
    if (pass > 0) from = opaque_pointer(from + pass_bytes);
    if (!Matrix::has_unit(pass)) return;
    const int line = pass * kPassLines;
    const bool same_swizzle = line % 8 == 0;
    const u32 offset = same_swizzle ? to + line * kLineBytes : Matrix::destination({0}, pass, 0);
    copy_or_zeros(tile + offset, from, (kPadded ? line : 0) < lines_left);
  }

  CKTUNE_INLINE void advance() {
    from += kLineBytes - i64{pass_bytes} * (Matrix::kPasses - 1);
    depth_left -= kDepth;
    if (depth_left <= 0) lines_left = 0;
  }
};

// Reads a wave's fragments for a slice of K, from the buffer at an offset.
template <class ATile, class BTile>
struct FragmentReader {
  const Wave& wave;

  CKTUNE_INLINE explicit FragmentReader(const Wave& wave) : wave(wave) {}

  CKTUNE_INLINE void read_a(Wave::Fragments& into, u32 buffer, int slice, int row) const {
    wave.read_one(into, buffer, slice, kColumnRepeats + row);
  }

  CKTUNE_INLINE void read_b(Wave::Fragments& into, u32 buffer, int slice, int column) const {
    wave.read_one(into, buffer, slice, column);
  }
};

// With a contiguous K the swizzle is an XOR within a line, so going to another slice is one too.
template <>
struct FragmentReader<SharedTile<false>, SharedTile<false>> {
  using Mma = MatrixInstruction<Element>;

  u32 a, b;  // Where this lane reads its first fragments, within a buffer.

  CKTUNE_INLINE explicit FragmentReader(const Wave& wave)
      : a(kept_in_register(Mma::a_offset(SharedTile<false>{0}, wave.row, 0, wave.lane))),
        b(kept_in_register(
            Mma::b_offset(SharedTile<false>{OperandA::kBytes}, wave.column, 0, wave.lane))) {}

  CKTUNE_INLINE static Words<16> read(u32 first, int slice, int repeat) {
    const u32 byte = slice * kWarpDepth * sizeof(Element);
    return load_matrices((first ^ byte) + repeat * kWarpSide * kLineBytes);
  }

  template <class Fragments>
  CKTUNE_INLINE void read_a(Fragments& into, u32 buffer, int slice, int row) const {
    into.a[row] = read(buffer + a, slice, row);
  }

  template <class Fragments>
  CKTUNE_INLINE void read_b(Fragments& into, u32 buffer, int slice, int column) const {
    into.b[column] = read(buffer + b, slice, column);
  }
};

}  // namespace tile

#endif
