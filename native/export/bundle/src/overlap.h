// Where a problem's operands lie in memory, and whether C shares any of it with an input.
#pragma once
#include <array>
#include <cstdint>

#include "contents.h"

namespace cktune::bundle {

// An operand as equally spaced lines of contiguous elements. All are in bytes.
struct Extent {
  std::uintptr_t line = 0;
  std::uintptr_t pitch = 0;  // From one line to the next.
  std::uintptr_t span = 0;   // From the first element to the end of the last.
};

// Those of A, B and C.
inline std::array<Extent, 3> extents_of(const Shape& shape, Integer m) {
  const auto extent = [&](int slot, Integer rows, Integer columns, Integer ld, bool broadcast) {
    const bool row_major = shape.layout[slot] == 'r';
    const std::uintptr_t element = shape.element_bytes[slot];
    const std::uintptr_t lines = (broadcast ? 1 : shape.batch) * (row_major ? rows : columns);
    const std::uintptr_t line = (row_major ? columns : rows) * element;
    const std::uintptr_t pitch = ld * element;
    return Extent{line, pitch, (lines - 1) * pitch + line};
  };
  return {extent(0, m, shape.k, shape.lda ? shape.lda : m, shape.broadcast == "a"),
          extent(1, shape.k, shape.n, shape.ldb, shape.broadcast == "b"),
          extent(2, m, shape.n, shape.ldc, false)};
}

// Column slices of one wider matrix interleave without sharing an element, and so do not count.
inline bool overlaps(std::uintptr_t first_start, const Extent& first, std::uintptr_t second_start,
                     const Extent& second) {
  if (second_start < first_start) return overlaps(second_start, second, first_start, first);
  const std::uintptr_t distance = second_start - first_start;
  if (distance >= first.span) return false;
  if (first.pitch != second.pitch) return true;
  const std::uintptr_t column = distance % first.pitch;
  return column < first.line || column + second.line > first.pitch;
}

}  // namespace cktune::bundle
