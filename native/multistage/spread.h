// Laying a block's threads over lines whose length is known only at run time.
#pragma once
#include "common/platform.h"

namespace multistage {

struct Spread {
  u32 along, down;     // How many threads lie along a line, and so how many lines they cover.
  u32 position, line;  // This thread's own.
};

// The fewest threads along a line that cover `length` units, as a power of two up to kMostAlong.
// A short line then still keeps most of them busy.
template <int kMostAlong>
CKTUNE_INLINE Spread spread_threads(u32 length) {
  u32 bits = 0;
  CKTUNE_UNROLL
  for (u32 along = 1; along < kMostAlong; along *= 2) bits += along < length;
  const u32 along = 1 << bits;
  return {along, u32{kThreads} >> bits, thread_index() & (along - 1), thread_index() >> bits};
}

}  // namespace multistage
