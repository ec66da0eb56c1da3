// The last pass of an expert layer. Each token's terms are added in fp32, in the order of its
// choices, so the result repeats bit for bit. It needs `Summed`, the type of y.
#pragma once
#include "common/conversions.h"
#include "common/global.h"
#include "common/overlap.h"

namespace experts {

constexpr int kSumThreads = 128, kSumWidth = 8;  // A thread takes kSumWidth columns of one token.

struct SumOperands {
  const Summed* terms;     // The second product's rows, in the sorted order.
  const int* row_of_slot;  // From the sort.
  const float* weights;
  Summed* y;
  i64 pitch;  // Elements from one row of terms to the next: a multiple of kSumWidth.
  int top_k, hidden;
};

CKTUNE_INLINE void add_terms(const SumOperands& given, u32 token, int column,
                             float (&sums)[kSumWidth]) {
  using Terms = Pack<Summed, kSumWidth>;
  constexpr int kBatch = 8;  // So many loads are in flight at once.
  for (int first = 0; first < given.top_k; first += kBatch) {
    const int first_slot = token * given.top_k + first;
    int rows[kBatch];
    float weights[kBatch];
    CKTUNE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i < given.top_k;
      rows[i] = exists ? load_global<int>(given.row_of_slot + first_slot + i) : -1;
      weights[i] = exists ? load_global<float>(given.weights + first_slot + i) : 0;
    }
    Terms loaded[kBatch] = {};
    CKTUNE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] < 0) continue;
      loaded[i] = load_global<Terms>(given.terms + rows[i] * given.pitch + column);
    }
    CKTUNE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] < 0) continue;  // A skipped slot's weight may be NaN.
      CKTUNE_UNROLL
      for (int j = 0; j < kSumWidth; ++j) sums[j] += weights[i] * widen(loaded[i].at[j]);
    }
  }
}

CKTUNE_KERNEL_OF(kSumThreads) sum_terms(SumOperands given) {
  release_next_kernel();
  const u32 blocks_per_token = ceil_div<u32>(given.hidden, kSumThreads * kSumWidth);
  const u32 token = block_index() / blocks_per_token;
  const int column = (block_index() % blocks_per_token * kSumThreads + thread_index()) * kSumWidth;
  wait_for_previous_kernel();
  if (column >= given.hidden) return;
  float sums[kSumWidth] = {};
  add_terms(given, token, column, sums);
  Pack<Summed, kSumWidth> rounded;
  CKTUNE_UNROLL
  for (int j = 0; j < kSumWidth; ++j) narrow(rounded.at[j], sums[j]);
  Summed* to = given.y + i64{token} * given.hidden + column;
  if (column + kSumWidth <= given.hidden && is_aligned(to, sizeof rounded)) {
    store_global(to, rounded);
    return;
  }
  CKTUNE_UNROLL
  for (int j = 0; j < kSumWidth; ++j) {
    if (column + j < given.hidden) store_global(to + j, rounded.at[j]);
  }
}
CKTUNE_EXPORT(sum_terms)

}  // namespace experts
