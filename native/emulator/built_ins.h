// What a GPU compiler provides, under its own names, so that a kernel's source compiles unchanged
// with a host compiler. The compiler's flags name the architecture.
#pragma once
#include "emulator/matrix.h"
#include "emulator/memory.h"
#include "host/call.h"

#define CKTUNE_EMULATOR
#define CKTUNE_INLINE inline
#define CKTUNE_DATA extern "C" __attribute__((visibility("default"))) const
#define CKTUNE_KERNEL_OF(threads) static void

constexpr auto run_emulated = emulator::run_grid;

// Runs a whole grid on the calling thread, and returns a fault or null.
#define CKTUNE_EXPORT(kernel)                                                        \
  extern "C" __attribute__((visibility("default"))) const char* cktune_##kernel(     \
      void* const* arguments, const emulator::Launch* launch) {                      \
    return run_emulated(                                                             \
        launch, [](void* const* values) { host::call(kernel, values); }, arguments); \
  }

inline void wait_for_previous_kernel() { emulator::machine.too_early = false; }
inline void release_next_kernel() {}

#if defined(__aarch64__)
#define _Float16 __fp16
#endif

#if defined(CKTUNE_SM)

namespace emulator {
struct Index {
  unsigned x;
};
}  // namespace emulator

#define threadIdx (emulator::Index{emulator::machine.thread})
#define blockIdx (emulator::Index{emulator::machine.block})
#define blockDim (emulator::Index{unsigned(emulator::machine.launch->threads)})
#define gridDim (emulator::Index{unsigned(emulator::machine.launch->blocks)})

// Each digit of `order` picks one of the eight bytes.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned order) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (order >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline void __syncthreads() { emulator::pause(emulator::Pause::kBarrier); }

#else

// Each byte of `order` picks one of the eight bytes.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned order) {
  if (order & 0xf8f8f8f8) emulator::fail("uses a form of v_perm_b32 that is not emulated");
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (order >> 8 * i & 7) & 0xff) << 8 * i;
  return result;
}

#define __bf16 short
#define __builtin_amdgcn_workitem_id_x() emulator::machine.thread
#define __builtin_amdgcn_workgroup_id_x() emulator::machine.block
#define __builtin_amdgcn_workgroup_size_x() emulator::machine.launch->threads
#define __builtin_amdgcn_grid_size_x() \
  (emulator::machine.launch->blocks * emulator::machine.launch->threads)
#define __builtin_amdgcn_s_barrier() emulator::pause(emulator::Pause::kBarrier)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_s_setprio(priority)
#define __builtin_amdgcn_readfirstlane(value) (value)

#define CKTUNE_EMULATE(Layout, Format) emulator::built_in<emulator::Layout, emulator::Format>
#define CKTUNE_EMULATE_MFMA(side, depth, Format) \
  emulator::built_in<emulator::Mfma<side, depth>, emulator::Format>
#define __builtin_amdgcn_mfma_f32_32x32x2f32 CKTUNE_EMULATE_MFMA(32, 2, F32)
#define __builtin_amdgcn_mfma_f32_16x16x4f32 CKTUNE_EMULATE_MFMA(16, 4, F32)
#define __builtin_amdgcn_mfma_f32_32x32x8f16 CKTUNE_EMULATE_MFMA(32, 8, F16)
#define __builtin_amdgcn_mfma_f32_16x16x16f16 CKTUNE_EMULATE_MFMA(16, 16, F16)
#define __builtin_amdgcn_mfma_f32_32x32x16_f16 CKTUNE_EMULATE_MFMA(32, 16, F16)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16 CKTUNE_EMULATE_MFMA(16, 32, F16)
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k CKTUNE_EMULATE_MFMA(32, 8, BF16)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k CKTUNE_EMULATE_MFMA(16, 16, BF16)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16 CKTUNE_EMULATE_MFMA(32, 16, BF16)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16 CKTUNE_EMULATE_MFMA(16, 32, BF16)
#define __builtin_amdgcn_mfma_i32_32x32x8i8 CKTUNE_EMULATE_MFMA(32, 8, I8)
#define __builtin_amdgcn_mfma_i32_16x16x16i8 CKTUNE_EMULATE_MFMA(16, 16, I8)
#define __builtin_amdgcn_mfma_i32_32x32x16_i8 CKTUNE_EMULATE_MFMA(32, 16, I8)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8 CKTUNE_EMULATE_MFMA(16, 32, I8)
#define __builtin_amdgcn_mfma_i32_32x32x32_i8 CKTUNE_EMULATE_MFMA(32, 32, I8)
#define __builtin_amdgcn_mfma_i32_16x16x64_i8 CKTUNE_EMULATE_MFMA(16, 64, I8)
#define __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8 CKTUNE_EMULATE_MFMA(32, 16, FP8)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8 CKTUNE_EMULATE_MFMA(16, 32, FP8)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf8_bf8 CKTUNE_EMULATE_MFMA(32, 16, BF8)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8 CKTUNE_EMULATE_MFMA(16, 32, BF8)
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4 emulator::f8f6f4<emulator::Mfma<32, 64>>
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4 emulator::f8f6f4<emulator::Mfma<16, 128>>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 CKTUNE_EMULATE(Rdna3Wmma, F16)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 CKTUNE_EMULATE(Rdna3Wmma, BF16)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 CKTUNE_EMULATE(Rdna4Wmma<2>, F16)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 CKTUNE_EMULATE(Rdna4Wmma<2>, BF16)
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12 CKTUNE_EMULATE(Rdna4Wmma<1>, FP8)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf8_bf8_w32_gfx12 CKTUNE_EMULATE(Rdna4Wmma<1>, BF8)
#define CKTUNE_EMULATE_MIXED(A, B, ...) \
  emulator::built_in<emulator::__VA_ARGS__, emulator::A, emulator::B>
#define __builtin_amdgcn_mfma_f32_32x32x16_fp8_bf8 CKTUNE_EMULATE_MIXED(FP8, BF8, Mfma<32, 16>)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8 CKTUNE_EMULATE_MIXED(FP8, BF8, Mfma<16, 32>)
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_bf8_w32_gfx12 \
  CKTUNE_EMULATE_MIXED(FP8, BF8, Rdna4Wmma<1>)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf8_fp8 CKTUNE_EMULATE_MIXED(BF8, FP8, Mfma<32, 16>)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8 CKTUNE_EMULATE_MIXED(BF8, FP8, Mfma<16, 32>)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf8_fp8_w32_gfx12 \
  CKTUNE_EMULATE_MIXED(BF8, FP8, Rdna4Wmma<1>)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 emulator::integer_wmma<emulator::Rdna3Wmma>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 \
  emulator::integer_wmma<emulator::Rdna4Wmma<1>>

#endif
