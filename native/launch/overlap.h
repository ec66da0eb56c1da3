// Whether two operands share any memory.
#pragma once
#include <cstdint>

namespace cktune::launch {

// An operand as equally spaced lines of contiguous elements. All are in bytes.
struct Extent {
  std::uintptr_t line = 0;
  std::uintptr_t pitch = 0;  // From one line to the next.
  std::uintptr_t span = 0;   // From the first element to the end of the last.
};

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

}  // namespace cktune::launch
