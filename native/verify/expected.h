// What an element of C must be.
#pragma once
#include "verify/support.h"

namespace verify {

template <class Element>
constexpr bool kIsInteger = kSame<Element, int8> || kSame<Element, int32>;

// What one element of C must be, give or take `bound`.
struct Expected {
  decltype(decode(C{})) value;  // An int32 does not fit in a float.
  float bound;

  // For an element that the operation leaves unspecified.
  CKTUNE_INLINE static Expected anything() { return {0, -1}; }
};

// An element may be off by
//   sum_error * (the sum of the terms' magnitudes) + relative * |value| + absolute.
// When all three are zero, it must be the value rounded as C's type would round it.
struct Bound {
  float sum_error, relative, absolute;

  CKTUNE_INLINE Expected around(double exact, float size) const {
    using Value = decltype(Expected::value);
    const float margin = sum_error * size + relative * magnitude(exact) + absolute;
    if constexpr (kIsInteger<C>) {
      return {Value(i64(exact)), margin};  // It wraps, as the hardware's sums do.
    } else {
      // An infinite margin would let any number pass for an infinity.
      if (!(magnitude(exact) <= 0x1.fffffep127f)) return {Value(exact), 0};
      C rounded;
      encode(rounded, exact);
      const bool strict = sum_error == 0 && relative == 0 && absolute == 0 && !kFeedsFormula;
      return {Value(strict ? decode(rounded) : exact), margin};
    }
  }
};

}  // namespace verify
