// The kernels that run between timed launches, and between samples.
#include "common/global.h"

// It stands for the norm, activation or residual addition that a model runs between its GEMMs: it
// is short, and does not cooperate with a dependent launch.
CKTUNE_KERNEL spacer(Words<16>* data) {
  Words<16>* own = data + block_index() * block_size() + thread_index();
  Words<16> words = load_global<Words<16>>(own);
  CKTUNE_UNROLL
  for (int i = 0; i < 4; ++i) words.at[i] += 1;
  store_global(own, words);
}
CKTUNE_EXPORT(spacer)

// Fills the last-level cache with clean lines of zeros, by reading a word of each. The store never
// happens, and only keeps the compiler from dropping the loads.
CKTUNE_KERNEL flush_cache(u32* zeros, u32 line_words, u32 lines) {
  u32 seen = 0;
  const u32 threads = block_count() * block_size();
  CKTUNE_UNROLL_BY_FOUR
  for (u32 line = block_index() * block_size() + thread_index(); line < lines; line += threads) {
    seen |= load_global<u32>(zeros + u64{line} * line_words);
  }
  if (seen) store_global(zeros, seen);
}
CKTUNE_EXPORT(flush_cache)
