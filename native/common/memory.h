// A portable kernel's every access to shared memory (LDS), and its signals to other blocks. Going
// through these is what lets the emulator check ranges and barriers. It needs kSharedBytes.
#pragma once
#include "common/global.h"

#if defined(CKTUNE_EMULATOR)

template <class T>
CKTUNE_INLINE T* shared_place(u32 offset, bool writing) {
  return static_cast<T*>(
      emulator::check_shared(offset, sizeof(T), alignof(T), kSharedBytes, writing));
}

#else

// Static on AMD, where the compiler then accounts for it. NVIDIA allows only 48 KiB of that.
#if defined(CKTUNE_AMD)
__attribute__((shared, aligned(16))) static u8 shared_memory[kSharedBytes];
#else
extern __shared__ __align__(128) u8 shared_memory[];
#endif

template <class T>
CKTUNE_INLINE T* shared_place(u32 offset, bool) {
  return reinterpret_cast<T*>(shared_memory + offset);
}

#endif

template <class T>
CKTUNE_INLINE T load_shared(u32 offset) {
  return *shared_place<T>(offset, false);
}

template <class T>
CKTUNE_INLINE void store_shared(u32 offset, T value) {
  *shared_place<T>(offset, true) = value;
}

// 16 bytes from global to shared memory. They have arrived after finish_copies() and a barrier.
CKTUNE_INLINE void copy_to_shared(u32 offset, const void* from) {
#if defined(__CUDACC_RTC__)
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                   u32(__cvta_generic_to_shared(shared_memory)) + offset),
               "l"(from)
               : "memory");
#elif defined(CKTUNE_EMULATOR) && defined(CKTUNE_SM)
  emulator::start_copy(offset, load_global<Words<16> >(from).at, kSharedBytes);
#else
  store_shared(offset, load_global<Words<16> >(from));
#endif
}

CKTUNE_INLINE Words<16> load_or_zeros(const void* from, bool inside) {
  return inside ? load_global<Words<16> >(from) : Words<16>{};
}

// As copy_to_shared(). Unless `inside`, it writes zeros and reads nothing.
CKTUNE_INLINE void copy_or_zeros(u32 offset, const void* from, bool inside) {
#if defined(__CUDACC_RTC__)
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   u32(__cvta_generic_to_shared(shared_memory)) + offset),
               "l"(from), "r"(inside ? 16 : 0)
               : "memory");
#elif defined(CKTUNE_EMULATOR) && defined(CKTUNE_SM)
  emulator::start_copy(offset, load_or_zeros(from, inside).at, kSharedBytes);
#else
  store_shared(offset, load_or_zeros(from, inside));
#endif
}

CKTUNE_INLINE void finish_copies() {
#if defined(__CUDACC_RTC__)
  asm volatile("cp.async.wait_all;" ::: "memory");
#elif defined(CKTUNE_EMULATOR) && defined(CKTUNE_SM)
  emulator::finish_copies();
#endif
}

// Closes a group of copies.
CKTUNE_INLINE void commit_copies() {
#if defined(__CUDACC_RTC__)
  asm volatile("cp.async.commit_group;" ::: "memory");
#elif defined(CKTUNE_EMULATOR) && defined(CKTUNE_SM)
  emulator::commit_copies();
#endif
}

// Waits for this thread's copies, apart from those of the latest kGroups groups.
template <int kGroups>
CKTUNE_INLINE void wait_for_copies() {
#if defined(__CUDACC_RTC__)
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
#elif defined(CKTUNE_EMULATOR) && defined(CKTUNE_SM)
  emulator::finish_copies(kGroups + 1);
#endif
}

// Orders the accesses of a wave's lanes among themselves. All of them must call it.
CKTUNE_INLINE void wave_sync() {
#if defined(CKTUNE_EMULATOR)
  emulator::wave_barrier();
#elif defined(CKTUNE_AMD)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
  __syncwarp();
#endif
}

// Orders this thread's accesses for every block of the grid, whichever die it is on.
CKTUNE_INLINE void grid_fence() {
#if defined(__CUDACC_RTC__)
  __threadfence();
#elif defined(CKTUNE_AMD)
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
#endif
}

CKTUNE_INLINE void store_flag(void* flag, u64 value) {
#if defined(__CUDACC_RTC__)
  *global_place<volatile u64>(flag) = value;
#else
  __atomic_store_n(global_place<u64>(flag), value, __ATOMIC_RELAXED);
#endif
}

CKTUNE_INLINE void await_flag(void* flag, u64 value) {
#if defined(CKTUNE_EMULATOR)
  if (load_global<u64>(flag) != value) emulator::fail("waits for a flag that no earlier block set");
#elif defined(__CUDACC_RTC__)
  while (*global_place<volatile u64>(flag) != value) continue;
#else
  while (__atomic_load_n(global_place<u64>(flag), __ATOMIC_RELAXED) != value) continue;
#endif
}
