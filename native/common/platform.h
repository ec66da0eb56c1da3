// The little that differs between NVRTC, a HIP compiler, the emulator and a host compiler. Kernels
// include no system header on a GPU, so they compile with a bare run-time compiler.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#if defined(CKTUNE_EMULATOR)

// native/emulator/ comes ahead of this file. It defines these macros, and the GPU's built-ins.

#elif defined(__CUDACC_RTC__)

#define CKTUNE_SM (__CUDA_ARCH__ / 10)
#define CKTUNE_INLINE __device__ __forceinline__
#define CKTUNE_KERNEL_OF(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define CKTUNE_DATA extern "C" __device__ const

#elif defined(__HIP__)

#define CKTUNE_AMD __amdgcn_processor__
#define CKTUNE_INLINE __attribute__((device, always_inline)) inline
#define CKTUNE_KERNEL_OF(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#define CKTUNE_DATA extern "C" __attribute__((device, used)) const

#else

#include "host/block.h"

#define CKTUNE_HOST
#define CKTUNE_DATA extern "C" __attribute__((visibility("default"))) const
#define CKTUNE_INLINE inline __attribute__((always_inline))
#define CKTUNE_KERNEL_OF(threads) static void

// Gives a kernel the one signature that the host runtime calls.
#define CKTUNE_EXPORT(kernel)                                             \
  extern "C" __attribute__((visibility("default"))) void cktune_##kernel( \
      void* const* arguments, const host::Block* block) {                 \
    host::this_block = *block;                                            \
    host::call(kernel, arguments);                                        \
  }

#endif

#if defined(CKTUNE_HOST)
#define CKTUNE_UNROLL _Pragma("GCC unroll 32")
#define CKTUNE_NO_UNROLL _Pragma("GCC unroll 1")
#elif defined(CKTUNE_EMULATOR)
#define CKTUNE_UNROLL
#define CKTUNE_UNROLL_BY_FOUR
#define CKTUNE_NO_UNROLL
#else
#define CKTUNE_EXPORT(kernel)
#define CKTUNE_UNROLL _Pragma("unroll")
#define CKTUNE_UNROLL_BY_FOUR _Pragma("unroll 4")
#define CKTUNE_NO_UNROLL _Pragma("unroll 1")
#endif

#define CKTUNE_KERNEL CKTUNE_KERNEL_OF(128)

#if defined(CKTUNE_AMD) && !defined(__GFX11__) && !defined(__GFX12__)
#define CKTUNE_CDNA
#endif

// Keeps to few enough registers for so many blocks to share a compute unit.
#if defined(__CUDACC_RTC__)
#define CKTUNE_KERNEL_RESIDENT(threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks)
#else
#define CKTUNE_KERNEL_RESIDENT(threads, blocks) CKTUNE_KERNEL_OF(threads)
#endif

// For HIP a constant outside any function is the host's, which cannot call a device function.
#if defined(__HIP__)
#define CKTUNE_CONSTANT __attribute__((always_inline)) constexpr
#else
#define CKTUNE_CONSTANT CKTUNE_INLINE constexpr
#endif

#if defined(CKTUNE_AMD)

CKTUNE_INLINE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
CKTUNE_INLINE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
CKTUNE_INLINE u32 block_size() { return __builtin_amdgcn_workgroup_size_x(); }
CKTUNE_INLINE u32 block_count() { return __builtin_amdgcn_grid_size_x() / block_size(); }

CKTUNE_INLINE void block_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

#elif defined(CKTUNE_SM)

CKTUNE_INLINE u32 thread_index() { return threadIdx.x; }
CKTUNE_INLINE u32 block_index() { return blockIdx.x; }
CKTUNE_INLINE u32 block_size() { return blockDim.x; }
CKTUNE_INLINE u32 block_count() { return gridDim.x; }
CKTUNE_INLINE void block_sync() { __syncthreads(); }

#else

CKTUNE_INLINE u32 thread_index() { return 0; }
CKTUNE_INLINE u32 block_index() { return host::this_block.index; }
CKTUNE_INLINE u32 block_size() { return 1; }
CKTUNE_INLINE u32 block_count() { return host::this_block.count; }

#endif

template <class To, class From>
CKTUNE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
#if defined(__CUDACC_RTC__)
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

template <class T>
CKTUNE_CONSTANT T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
CKTUNE_CONSTANT T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CKTUNE_CONSTANT T ceil_div(T value, T step) {
  return value / step + (value % step != 0);
}

// The narrow floating-point types, as storage. Each family converts them in its own way.
struct fp16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct fp8 {
  u8 bits;
};
struct bf8 {
  u8 bits;
};
struct tf32 {
  u32 bits;
};
using fp32 = float;
using int8 = signed char;
using int32 = int;

// CDNA 3 has 8-bit formats of its own: a bias one higher, no negative zero, and one NaN.
#if defined(__gfx942__)
constexpr bool kFnuz = true;
#else
constexpr bool kFnuz = false;
#endif

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Either {
  using Type = First;
};
template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};
