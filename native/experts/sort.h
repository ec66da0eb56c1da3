// A stable counting sort of an expert layer's slots by their ids. Slot t * top_k + j is token t's
// j-th choice, and its place in the sorted order is its row. A slot whose id is out of range gets
// no row. No block waits for another, and nothing needs to be cleared beforehand.
//
// Each block places a run of the slots, for which it needs to know how many of each expert's slots
// there are in all, and how many come before its run. With few slots every block counts them all
// for itself. With many, count_slots runs first and leaves each block's counts in the workspace.
#pragma once
#include "common/overlap.h"
#include "experts/tile_listing.h"

namespace experts {

struct SortedSlots {
  int* token_of_row;  // Entries past the last expert's rows are never written.
  int* row_of_slot;   // -1 where the slot is skipped.
};

struct SortRuns {
  const int* ids;
  int slots, top_k;
  int length;  // The slots of one block.

  CKTUNE_INLINE int begin() const { return smaller<int>(slots, block_index() * length); }
  CKTUNE_INLINE int end() const { return smaller(slots, begin() + length); }
};

// Calls visit(slot, expert) for this thread's share of the slots from `begin` to `end`, less those
// that are skipped. Several loads are in flight at once.
template <class Visit>
CKTUNE_INLINE void for_each_slot(const int* ids, int begin, int end, int experts, Visit visit) {
  constexpr int kBatch = 8;
  for (int first = begin + thread_index(); first < end; first += kBatch * kSortThreads) {
    u32 loaded[kBatch];
    CKTUNE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * kSortThreads;
      loaded[i] = slot < end ? load_global<u32>(ids + slot) : ~0u;
    }
    CKTUNE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (loaded[i] < u32(experts)) visit(first + i * kSortThreads, loaded[i]);
    }
  }
}

// A block's counts are padded to whole vectors of four.
CKTUNE_INLINE int count_pitch(int experts) { return (experts + 3) / 4 * 4; }

CKTUNE_KERNEL_OF(kSortThreads) count_slots(SortRuns runs, u32* block_counts, int experts) {
  release_next_kernel();
  const SharedWords counts{0};
  const int pitch = count_pitch(experts);
  for_each_in_block(pitch, [&](int expert) { counts.set(expert, 0); });
  block_sync();
  wait_for_previous_kernel();
  for_each_slot(runs.ids, runs.begin(), runs.end(), experts,
                [&](int, u32 expert) { counts.add(expert, 1); });
  block_sync();
  for_each_in_block(pitch, [&](int expert) {
    store_global(block_counts + block_index() * pitch + expert, counts.get(expert));
  });
}
CKTUNE_EXPORT(count_slots)

// Adds the counts of the blocks before this one to `earlier`, and the others' to `later`.
CKTUNE_INLINE void add_block_counts(const u32* block_counts, int experts, SharedWords earlier,
                                    SharedWords later) {
  constexpr int kBatch = 8;
  const u32 pitch = count_pitch(experts), vectors = pitch / 4, stripes = kSortThreads / vectors;
  const u32 first_expert = thread_index() % vectors * 4, stripe = thread_index() / vectors;
  if (stripe >= stripes) return;
  u32 before[4] = {}, after[4] = {};
  for (u32 first = stripe; first < block_count(); first += kBatch * stripes) {
    Words<16> loaded[kBatch] = {};
    CKTUNE_UNROLL
    for (u32 i = 0, block = first; i < kBatch; ++i, block += stripes) {
      if (block >= block_count()) continue;
      loaded[i] = load_global<Words<16> >(block_counts + block * pitch + first_expert);
    }
    CKTUNE_UNROLL
    for (u32 i = 0, block = first; i < kBatch; ++i, block += stripes) {
      CKTUNE_UNROLL
      for (int j = 0; j < 4; ++j) {
        before[j] += block < block_index() ? loaded[i].at[j] : 0;
        after[j] += block < block_index() ? 0 : loaded[i].at[j];
      }
    }
  }
  CKTUNE_UNROLL
  for (int j = 0; j < 4; ++j) {  // The padding's counts are zero.
    if (before[j]) earlier.add(first_expert + j, before[j]);
    if (after[j]) later.add(first_expert + j, after[j]);
  }
}

CKTUNE_INLINE int count_bits(u32 word) {
#if defined(__CUDACC_RTC__)
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// The block places 32 * `mask_words` slots in each round. An expert's mask has a bit for each of
// them, so the bits below a slot's own count the slots that go before it. `block_counts` is null
// where count_slots has not run.
CKTUNE_KERNEL_OF(kSortThreads)
sort_slots(SortRuns runs, const u32* block_counts, SortedSlots sorted, RowTiles list,
           int mask_words) {
  release_next_kernel();
  const int experts = list.experts, thread = thread_index();
  const TileMemory memory(experts);
  const SharedWords earlier{memory.end}, later{earlier.start + experts};
  const SharedWords masks{later.start + experts};
  for_each_in_block((2 + mask_words) * experts, [&](int word) { earlier.set(word, 0); });
  block_sync();

  wait_for_previous_kernel();
  const int round_length = 32 * mask_words, begin = runs.begin(), end = runs.end();
  const auto id_in_round = [&](int first) {
    const bool has_slot = thread < round_length && first + thread < end;
    return has_slot ? load_global<u32>(runs.ids + first + thread) : ~0u;
  };
  u32 next_id = id_in_round(begin);
  if (block_counts) {
    add_block_counts(block_counts, experts, earlier, later);
  } else {
    for_each_slot(runs.ids, 0, runs.slots, experts,
                  [&](int slot, u32 expert) { (slot < begin ? earlier : later).add(expert, 1); });
  }
  block_sync();
  exclusive_scan(
      experts, [&](int expert) { return earlier.get(expert) + later.get(expert); },
      [](u32 a, u32 b) { return a + b; }, memory.segments, memory.starts);

  for (int first = begin; first < end; first += round_length) {
    const u32 expert = next_id, bit = 1u << thread % 32;
    next_id = id_in_round(first + round_length);
    const bool is_placed = expert < u32(experts);
    const int slot = first + thread, own_word = thread / 32;
    if (is_placed) masks.add(own_word * experts + expert, bit);
    block_sync();
    int row = -1;
    if (is_placed) {
      row = memory.starts.get(expert) + earlier.get(expert);
      row += count_bits(masks.get(own_word * experts + expert) & (bit - 1));
      CKTUNE_UNROLL_BY_FOUR
      for (int word = 0; word < own_word; ++word) {
        row += count_bits(masks.get(word * experts + expert));
      }
      store_global<int>(sorted.token_of_row + row, u32(slot) / u32(runs.top_k));
    }
    if (thread < round_length && slot < end) store_global(sorted.row_of_slot + slot, row);
    if (first + round_length >= end) break;
    block_sync();
    if (is_placed) {  // Adding a bit's negative clears it.
      masks.add(own_word * experts + expert, -bit);
      earlier.add(expert, 1);
    }
  }
  write_row_tiles(list, memory.starts, memory.segments, memory.first_tiles);
}
CKTUNE_EXPORT(sort_slots)

}  // namespace experts
