// Copies from global to shared memory that stay in flight while a block computes (cp.async).
// Where the chip has none, they go through registers and are finished at once.
#pragma once
#include "common/memory.h"

namespace multistage {

// With the constant apart, it becomes the instruction's immediate offset.
template <class T>
CKTUNE_INLINE T load_shared_at(u32 base, int constant) {
#if defined(CKTUNE_EMULATOR)
  return load_shared<T>(base + constant);
#else
  return *reinterpret_cast<const T*>(shared_place<u8>(base, false) + constant);
#endif
}

// The same value. What is worked out from it stays inside the loop, and so holds no register there
// while another path runs.
CKTUNE_INLINE i64 unhoisted(i64 value) {
#if defined(__CUDACC_RTC__)
  asm volatile("" : "+l"(value));
#endif
  return value;
}

// Reads kUnit bytes in pieces of one element. Only the first `inside` are read; the rest are zero.
template <int kUnit>
CKTUNE_INLINE Words<kUnit> load_elements(const u8* from, u32 inside) {
  constexpr int kCount = kUnit / sizeof(Element);
  Pack<Element, kCount> elements{};
  CKTUNE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i * sizeof(Element) < inside) {
      elements.at[i] = load_global<Element>(from + i * sizeof(Element));
    }
  }
  return bit_cast<Words<kUnit>>(elements);
}

// Copies kUnit aligned bytes, of which only the first `inside` are read and the rest are zero.
// Only whole vectors can bypass L1.
template <int kUnit, bool kThroughL1 = true>
CKTUNE_INLINE void copy_async(u32 offset, const u8* from, u32 inside) {
#if defined(__CUDACC_RTC__)
  const u32 to = u32(__cvta_generic_to_shared(shared_memory)) + offset;
  if constexpr (kUnit == 16 && !kThroughL1) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(inside)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(to), "l"(from),
                 "r"(inside), "n"(kUnit)
                 : "memory");
  }
#else
  const bool whole = inside == kUnit;
  store_shared(offset,
               whole ? load_global<Words<kUnit>>(from) : load_elements<kUnit>(from, inside));
#endif
}

// L2 is coherent, so this is safe even while the previous kernel is still writing there.
CKTUNE_INLINE void prefetch_to_l2(const u8* address) {
#if defined(__CUDACC_RTC__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Marks shared memory that is read although nothing was copied there. The emulator fills it with
// NaN, which shows that it reaches no stored result.
template <int kUnit>
CKTUNE_INLINE void leave_stale(u32 offset) {
#if defined(CKTUNE_EMULATOR)
  Words<kUnit> junk;
  for (u32& word : junk.at) word = ~0u;
  store_shared(offset, junk);
#endif
}

}  // namespace multistage
