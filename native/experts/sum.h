// The last pass of an expert layer. Each token's terms are added in fp32, in the order of its
// choices, so the result repeats bit for bit. It needs `Summed`, the type of y.
#pragma once
#include "common/conversions.h"
#include "common/global.h"
#include "common/overlap.h"

namespace experts {

constexpr int kSumThreads = 128, kSumWidth = 8;  // A thread takes kSumWidth columns of one token.

struct SumOperands {
  const void* terms;       // A row for each slot. Those of skipped slots are never read.
  const int* row_of_slot;  // From the sort.
  const float* weights;    // Null if the terms are weighted already.
  Summed* y;
  i64 pitch;       // Elements from one row of terms to the next: a multiple of kSumWidth.
  i64 slice_step;  // Elements from one slice's terms to the next's.
  int slices;      // How many parts a term has, where the second product split its K.
  int top_k, hidden;
  int is_sorted;  // Whether the terms lie in the order of the rows, and not of the slots.
};

template <class Term>
CKTUNE_INLINE void add_terms(const SumOperands& given, u32 token, int column,
                             float (&sums)[kSumWidth]) {
  using Terms = Pack<Term, kSumWidth>;
  constexpr int kBatch = 16 / sizeof(Term);  // So many loads are in flight at once.
  const Term* columns = static_cast<const Term*>(given.terms) + column;
  for (int first = 0; first < given.top_k; first += kBatch) {
    const int first_slot = token * given.top_k + first;
    int rows[kBatch];
    float weights[kBatch];
    CKTUNE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i < given.top_k;
      rows[i] = exists ? load_global<int>(given.row_of_slot + first_slot + i) : -1;
      weights[i] = exists && given.weights ? load_global<float>(given.weights + first_slot + i) : 1;
    }
    for (int slice = 0; slice < given.slices; ++slice) {
      Terms loaded[kBatch] = {};
      CKTUNE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i] < 0) continue;
        const int row = given.is_sorted ? rows[i] : first_slot + i;
        loaded[i] = load_global<Terms>(columns + slice * given.slice_step + row * given.pitch);
      }
      CKTUNE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i] < 0) continue;  // A skipped slot's weight may be NaN.
        CKTUNE_UNROLL
        for (int j = 0; j < kSumWidth; ++j) sums[j] += weights[i] * widen(loaded[i].at[j]);
      }
    }
  }
}

template <class Term>
CKTUNE_INLINE void sum_tokens(const SumOperands& given) {
  release_next_kernel();
  const u32 blocks_per_token = ceil_div<u32>(given.hidden, kSumThreads * kSumWidth);
  const u32 token = block_index() / blocks_per_token;
  const int column = (block_index() % blocks_per_token * kSumThreads + thread_index()) * kSumWidth;
  wait_for_previous_kernel();
  if (column >= given.hidden) return;
  float sums[kSumWidth] = {};
  add_terms<Term>(given, token, column, sums);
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

CKTUNE_KERNEL_OF(kSumThreads) sum_terms(SumOperands given) { sum_tokens<Summed>(given); }
CKTUNE_EXPORT(sum_terms)

CKTUNE_KERNEL_OF(kSumThreads) sum_fp32_terms(SumOperands given) { sum_tokens<fp32>(given); }
CKTUNE_EXPORT(sum_fp32_terms)

}  // namespace experts
