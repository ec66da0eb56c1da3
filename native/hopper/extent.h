// The sizes of a problem, which the scheduler and the epilogue share.
#pragma once
#include "common/window.h"

namespace hopper {

// An operand's block scales. A line is one of A's rows, or 128 of B's columns.
struct ScaleMatrix {
  const float* data;
  u32 batch_step, line_step, block_step;
};

// The problem in wgmma's terms.
struct Extent {
  int rows, columns, depth, batches;
  int last_row, last_column;        // Where the plan lets the last tiles start.
  int row_batches, column_batches;  // Masks for the batch index: zero for a broadcast operand.
  u32 step_bytes;                   // What lands in a stage.
#if defined(CKTUNE_BLOCK_SCALED)
  ScaleMatrix a_scales, b_scales;
#endif
#if defined(CKTUNE_CONVOLUTION)
  Window all;
  const Stored *a, *b;    // For hopper/recompute.h, which does without TMA.
  u32 filter_channels;    // From one tap of w to the next.
  u32 gathered_channels;  // Of one tap, without the padding.

  CKTUNE_INLINE Window window(u32 batch) const { return all.of_batch(batch); }
#else
  CKTUNE_INLINE Window window(u32) const { return {}; }
#endif
};

}  // namespace hopper
