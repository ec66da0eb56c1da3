// The shared memory of the sorting kernels. It is apart from common/memory.h, so that these kernels
// can join any family's source, whatever that does with its own.
#pragma once
#include "common/global.h"

namespace experts {

constexpr int kMostExperts = 1024;  // MOST_EXPERTS, in cktune/model/routed_problem.py.
constexpr int kSortThreads = 512;
constexpr int kSortWords = 12 << 10;  // Of 32 bits. On NVIDIA a launch asks for those it uses.

#if defined(CKTUNE_AMD) && !defined(CKTUNE_EMULATOR)
__attribute__((shared, aligned(16))) static u32 sort_memory[kSortWords];
#elif !defined(CKTUNE_EMULATOR)
extern __shared__ __align__(16) u32 sort_memory[];
#endif

// An array of 32-bit words, from word `start` on.
struct SharedWords {
  u32 start;

  CKTUNE_INLINE u32 get(u32 index) const { return *place(index, false); }
  CKTUNE_INLINE void set(u32 index, u32 value) const { *place(index, true) = value; }

  // Any number of threads may add to one word between two barriers, if none reads it there.
  CKTUNE_INLINE void add(u32 index, u32 value) const {
#if defined(CKTUNE_EMULATOR)
    *emulator::check_shared_atomic(4 * (start + index), limit()) += value;
#elif defined(CKTUNE_AMD)
    __hip_atomic_fetch_add(place(index, true), value, __ATOMIC_RELAXED,
                           __HIP_MEMORY_SCOPE_WORKGROUP);
#else
    atomicAdd(place(index, true), value);
#endif
  }

 private:
#if defined(CKTUNE_EMULATOR)
  static u32 limit() {
    const u32 asked = emulator::machine.launch->shared_bytes;
    return asked ? asked : 4 * kSortWords;
  }

  u32* place(u32 index, bool writing) const {
    return static_cast<u32*>(emulator::check_shared(4 * (start + index), 4, 4, limit(), writing));
  }
#else
  CKTUNE_INLINE u32* place(u32 index, bool) const { return sort_memory + start + index; }
#endif
};

// Visits this thread's share of 0 to count - 1.
template <class Visit>
CKTUNE_INLINE void for_each_in_block(int count, Visit visit) {
  for (int index = thread_index(); index < count; index += kSortThreads) visit(index);
}

constexpr int kScanSegment = 16;
constexpr int kScanWords = kMostExperts / kScanSegment;

// Sets to[i], for i from 0 to `count` inclusive, to the fold of from(j) over all j below i. The
// fold starts at zero. Whatever `from` reads must be behind a barrier, and this ends with one.
template <class From, class Fold>
CKTUNE_INLINE void exclusive_scan(int count, From from, Fold fold, SharedWords segments,
                                  SharedWords to) {
  const auto fold_segment = [&](int first, int end) {
    u32 result = 0;
    CKTUNE_UNROLL
    for (int i = 0; i < kScanSegment; ++i) {
      if (first + i < end) result = fold(result, from(first + i));
    }
    return result;
  };
  for_each_in_block(count / kScanSegment, [&](int segment) {
    segments.set(segment, fold_segment(segment * kScanSegment, count));
  });
  block_sync();
  for_each_in_block(count + 1, [&](int index) {
    const int whole_segments = index / kScanSegment;
    u32 result = fold_segment(whole_segments * kScanSegment, index);
    CKTUNE_UNROLL_BY_FOUR
    for (int i = 0; i < whole_segments; ++i) result = fold(result, segments.get(i));
    to.set(index, result);
  });
  block_sync();
}

}  // namespace experts
