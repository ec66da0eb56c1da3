// CDNA's buffer loads: a descriptor that is the same in every lane, and a 32-bit offset for each.
#pragma once
#include "common/global.h"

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

}  // namespace tile

#endif
