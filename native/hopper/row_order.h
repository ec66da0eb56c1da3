// Which of a weight matrix's rows each of wgmma's rows is.
#pragma once
#include "common/platform.h"

namespace hopper {

// A thread's accumulators have rows r and r + 8 of each 16. In a gated product those are made the
// gate and the up projection of one channel. In any other, rows keep their order.
struct RowOrder {
  int sixteens_step, eights_step, row_step;

  CKTUNE_INLINE int stored_row(int row) const {
    return row / 16 * sixteens_step + row / 8 % 2 * eights_step + row % 8 * row_step;
  }
};

}  // namespace hopper
