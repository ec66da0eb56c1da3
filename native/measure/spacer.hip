// What runs between two timed launches. It stands for the norm, activation or residual addition
// that a model runs between its GEMMs: it is short, and does not cooperate with a dependent launch.
#include "common/global.h"

CKTUNE_KERNEL spacer(Words<16>* data) {
  Words<16>* own = data + block_index() * block_size() + thread_index();
  Words<16> words = load_global<Words<16>>(own);
  CKTUNE_UNROLL
  for (int i = 0; i < 4; ++i) words.at[i] += 1;
  store_global(own, words);
}
CKTUNE_EXPORT(spacer)
