// CDNA's buffer loads: a descriptor that is the same in every lane, and a 32-bit offset for each.
#pragma once
#include "common/memory.h"

#if defined(CKTUNE_CDNA)

namespace tile {

typedef u32 FourWords __attribute__((vector_size(16)));

#if defined(CKTUNE_EMULATOR)
using emulator::raw_buffer_load;
#else
// By the intrinsic's name, since clang has a built-in for it only from version 19.
__attribute__((device)) FourWords
raw_buffer_load(FourWords descriptor, u32 lane_offset, u32 scalar_offset,
                u32 cache_policy) __asm("llvm.amdgcn.raw.buffer.load.v4i32");
#endif

// Moves a value that all lanes share to a scalar register. Given a descriptor in vector registers,
// the compiler would put a loop over the lanes round each load.
CKTUNE_INLINE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }

template <class T>
CKTUNE_INLINE const T* uniform(const T* pointer) {
  const u64 address = reinterpret_cast<u64>(pointer);
  return reinterpret_cast<const T*>(u64{uniform(u32(address >> 32))} << 32 | uniform(u32(address)));
}

// Unless `wanted`, the buffer is empty: a load then gives zeros and touches no memory, with no
// branch.
CKTUNE_INLINE FourWords buffer_descriptor(const void* base, bool wanted) {
  constexpr u32 kRawDwords = 0x00020000;    // The descriptor's DATA_FORMAT is 32 bits.
  constexpr u32 kLargestSize = 0xfffffff0;  // With all ones, a vector instruction would choose it.
  const u64 address = reinterpret_cast<u64>(base);
  const u32 size = wanted ? kLargestSize : 0;
  return FourWords{u32(address), u32(address >> 32), uniform(size), kRawDwords};
}

// 16 bytes at any alignment. HSA runs kernels in the unaligned access mode, and LLVM relies on that
// in the same way.
CKTUNE_INLINE Words<16> buffer_load(const void* base, u32 offset, bool wanted) {
  return bit_cast<Words<16>>(raw_buffer_load(buffer_descriptor(base, wanted), offset, 0, 0));
}

// gfx950's load straight into LDS. Lane l's 16 bytes go to wave_start + 16 l, and have arrived
// after finish_direct_loads() and a barrier.
//
// It is assembly because the compiler would make every later read of LDS wait for its own form.
// The s_nop covers the wait states after writes to m0 and to the descriptor.
CKTUNE_INLINE void direct_load(u32 wave_start, const void* base, u32 offset, bool wanted) {
  const FourWords descriptor = buffer_descriptor(base, wanted);
#if defined(CKTUNE_EMULATOR)
  emulator::start_direct_load(wave_start, descriptor, offset, kSharedBytes);
#elif defined(__gfx950__)
  using SharedPointer = __attribute__((address_space(3))) u8*;
  const u32 to = u32(u64((SharedPointer)shared_memory)) + wave_start;
  asm volatile("s_mov_b32 m0, %0\n s_nop 3\n buffer_load_dwordx4 %1, %2, 0 offen lds" ::"s"(to),
               "v"(offset), "s"(descriptor)
               : "memory", "m0");
#endif
}

CKTUNE_INLINE void finish_direct_loads() {
#if defined(CKTUNE_EMULATOR)
  emulator::finish_copies();
#else
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

}  // namespace tile

#endif
