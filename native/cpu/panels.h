// Copying a step of each operand into fp32 panels, padded with zeros.
#pragma once
#include "common/views.h"
#include "cpu/cache_tile.h"

namespace cpu {

// Copies `lines` contiguous lines of `length` elements. place(line, at) says where a vector goes.
template <class Element, class Place>
CKTUNE_INLINE void pack(const Element* from, i64 ld, int lines, int length, Place place) {
  for (int line = 0; line < lines; ++line) {
    for (int at = 0; at < length; at += kLanes) {
      store(place(line, at), load_first(from + line * ld + at, length - at));
    }
  }
}

// As pack(), but a vector holds one position of kLanes lines.
template <class Element, class Place>
CKTUNE_INLINE void pack_transposed(const Element* from, i64 ld, int lines, int length,
                                   Place place) {
  for (int line = 0; line < lines; line += kLanes) {
    for (int at = 0; at < length; at += kLanes) {
      const Element* corner = from + line * ld + at;
      Vector square[kLanes];
      if (line + kLanes <= lines && at + kLanes <= length) {
        CKTUNE_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(corner + i * ld);
      } else {
        Vector edge[kLanes] = {};
        for (int i = 0; i < smaller(kLanes, lines - line); ++i) {
          edge[i] = load_first(corner + i * ld, length - at);
        }
        CKTUNE_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = edge[i];
      }
      transpose(square);
      CKTUNE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(place(at + i, line), square[i]);
    }
  }
}

// The part of an operand that one tile takes in one step. Its lines are A's rows or B's columns.
struct Part {
  const Element* matrix;
  i64 ld, size, first, k;
  int lines, depth;
  const Window& window;

  CKTUNE_INLINE const Element* corner(bool k_major) const {
    return matrix + (k_major ? first * ld + k : k * ld + first);
  }
};

#if defined(CKTUNE_CONVOLUTION)

constexpr bool kGathersA = kARowMajor, kGathersB = kBRowMajor;

// Copies `length` elements, from `start` on, of the windows at `count` positions. A tap's channels
// are contiguous. Each run may spill a vector into the next, which then overwrites it.
template <class Line>
CKTUNE_INLINE void gather(const Part& part, u32 first, int count, u32 start, int length,
                          Line line) {
  const WindowView view{{part.matrix, part.ld, u32(part.size), part.window}};
  Position positions[larger(kRows, kLanes)];
  for (int i = 0; i < count; ++i) positions[i] = view.outer(first + i);
  for (int done = 0, run; done < length; done += run) {
    const Tap tap = view.inner(start + done);
    run = smaller<i64>(length - done, part.window.channels.value - tap.channel);
    for (int i = 0; i < count; ++i) {
      const Address from = view.at(positions[i], tap);
      for (int at = 0; at < run; at += kLanes)
        store(line(i) + done + at,
              from.inside ? load_first(from.pointer + at, run - at) : Vector{});
    }
  }
}

CKTUNE_INLINE void gather_a(Scratch& scratch, const Part& a) {
  gather(a, a.first, a.lines, a.k, a.depth, [&](int row) { return scratch.a[row]; });
}

template <class Place>
CKTUNE_INLINE void gather_b(const Part& b, Place place) {
  for (int k = 0; k < b.depth; k += kARowMajor ? 1 : kLanes) {
    const auto below = [&](int line, int column) { return place(k + line, column); };
    if constexpr (kARowMajor) {
      const FilterView view{{b.matrix, b.ld, u32(b.size), b.window}};
      pack(view.at(view.outer(b.k + k), b.first).pointer, 0, 1, b.lines, below);
    } else {
      float lines[kLanes][kColumns + kLanes];
      const int count = smaller(kLanes, b.depth - k);
      gather(b, b.k + k, count, b.first, b.lines, [&](int line) { return lines[line]; });
      pack(lines[0], kColumns + kLanes, count, b.lines, below);
    }
  }
}

#else

constexpr bool kGathersA = false, kGathersB = false;
void gather_a(Scratch&, const Part&);
template <class Place>
void gather_b(const Part&, Place);

#endif

static void pack_a(Scratch& scratch, const Part& a) {
  const auto place = [&](int row, int k) { return &scratch.a[row][k]; };
  if constexpr (kGathersA) {
    gather_a(scratch, a);
  } else if constexpr (kARowMajor) {
    pack(a.corner(true), a.ld, a.lines, a.depth, place);
  } else {
    pack_transposed(a.corner(false), a.ld, a.depth, a.lines, place);
  }
  for (int row = a.lines; row % kRegisterRows; ++row) {
    __builtin_memset(scratch.a[row], 0, a.depth * sizeof(float));
  }
}

static void pack_b(Scratch& scratch, const Part& b) {
  const auto place = [&](int k, u32 column) {
    return &scratch.b[column / kRegisterColumns][k][column % kRegisterColumns];
  };
  if constexpr (kGathersB) {
    gather_b(b, place);
  } else if constexpr (kBRowMajor) {
    pack(b.corner(false), b.ld, b.depth, b.lines, place);
  } else {
    pack_transposed(b.corner(true), b.ld, b.lines, b.depth, place);
  }
  for (int column = ceil_div(b.lines, kLanes) * kLanes; column % kRegisterColumns;
       column += kLanes) {
    for (int k = 0; k < b.depth; ++k) store(place(k, column), Vector{});
  }
}

}  // namespace cpu
