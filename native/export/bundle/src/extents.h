// Where a problem's operands lie in memory.
#pragma once
#include <array>
#include <cstdint>

#include "contents.h"
#include "launch/overlap.h"

namespace cktune::bundle {

using launch::Extent;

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

}  // namespace cktune::bundle
