// The little that differs between a GPU compiler and a host compiler. Kernels include no system
// header on a GPU, so they compile with a bare run-time compiler.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#if defined(__CUDACC_RTC__)

#define CKTUNE_GPU 1
#define CKTUNE_INLINE __device__ __forceinline__
#define CKTUNE_KERNEL extern "C" __global__ void
#define CKTUNE_EXPORT(kernel)
#define CKTUNE_UNROLL _Pragma("unroll")
#define CKTUNE_NO_UNROLL _Pragma("unroll 1")

#else

#include "host/block.h"

#define CKTUNE_GPU 0
#define CKTUNE_INLINE inline __attribute__((always_inline))
#define CKTUNE_KERNEL static void
#define CKTUNE_UNROLL _Pragma("GCC unroll 32")
#define CKTUNE_NO_UNROLL _Pragma("GCC unroll 1")

// Gives a kernel the one signature that the host runtime calls.
#define CKTUNE_EXPORT(kernel)                                             \
  extern "C" __attribute__((visibility("default"))) void cktune_##kernel( \
      void* const* arguments, const host::Block* block) {                 \
    host::this_block = *block;                                            \
    host::call(kernel, arguments);                                        \
  }

#endif

template <class To, class From>
CKTUNE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#if CKTUNE_GPU
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

template <class T>
CKTUNE_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CKTUNE_INLINE constexpr T ceil_div(T value, T step) {
  return value / step + (value % step != 0);
}

// The 16-bit floating-point types, as storage. Each family converts them in its own way.
struct fp16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
using fp32 = float;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
