// MFMA (CDNA) and WMMA (RDNA), as the trait that the main loops use. See tile/instruction.h.
#pragma once
#include "tile/shared_tile.h"

namespace tile {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};

// An operand's bits, as the vector that a built-in is declared with.
template <class T, class Bits>
CKTUNE_INLINE auto as(Bits bits) {
  return bit_cast<typename VectorOf<T, sizeof(Bits) / sizeof(T)>::Type>(bits);
}

// D = A B + C by one instruction, kSide x kSide x kStep. E and F are the types of A and B.
template <class E, class F, int kSide, int kStep, class Bits, class Sums>
CKTUNE_INLINE Sums matrix_instruction(Bits a, Bits b, Sums c) {
#if defined(__GFX11__) || defined(__GFX12__)
#if defined(__GFX11__)
#define CKTUNE_WMMA(name) __builtin_amdgcn_wmma_##name##_w32
#else
#define CKTUNE_WMMA(name) __builtin_amdgcn_wmma_##name##_w32_gfx12
#define CKTUNE_FLOAT8(First, Second)                                                \
  if constexpr (kSame<E, First> && kSame<F, Second>) {                              \
    return CKTUNE_WMMA(f32_16x16x16_##First##_##Second)(as<int>(a), as<int>(b), c); \
  }
  CKTUNE_FLOAT8(fp8, fp8)
  CKTUNE_FLOAT8(fp8, bf8)
  CKTUNE_FLOAT8(bf8, fp8)
  CKTUNE_FLOAT8(bf8, bf8)
#endif
  if constexpr (kSame<E, fp16>)
    return CKTUNE_WMMA(f32_16x16x16_f16)(as<_Float16>(a), as<_Float16>(b), c);
  if constexpr (kSame<E, bf16>)
    return CKTUNE_WMMA(f32_16x16x16_bf16)(as<short>(a), as<short>(b), c);
  if constexpr (kSame<E, int8>) {  // Both are signed, and the sum wraps.
    return CKTUNE_WMMA(i32_16x16x16_iu8)(true, as<int>(a), true, as<int>(b), c, false);
  }
#else
#define CKTUNE_MFMA(Type, side, step, name, cast)                      \
  if constexpr (kSame<E, Type> && kSide == side && kStep == step) {    \
    return __builtin_amdgcn_mfma_##name(cast(a), cast(b), c, 0, 0, 0); \
  }
  CKTUNE_MFMA(fp32, 32, 2, f32_32x32x2f32, bit_cast<float>)
  CKTUNE_MFMA(fp32, 16, 4, f32_16x16x4f32, bit_cast<float>)
  CKTUNE_MFMA(fp16, 32, 8, f32_32x32x8f16, as<_Float16>)
  CKTUNE_MFMA(fp16, 16, 16, f32_16x16x16f16, as<_Float16>)
  CKTUNE_MFMA(bf16, 32, 8, f32_32x32x8bf16_1k, as<short>)
  CKTUNE_MFMA(bf16, 16, 16, f32_16x16x16bf16_1k, as<short>)
#if defined(__gfx90a__)
  CKTUNE_MFMA(int8, 32, 8, i32_32x32x8i8, bit_cast<int>)
  CKTUNE_MFMA(int8, 16, 16, i32_16x16x16i8, bit_cast<int>)
#else
  CKTUNE_MFMA(int8, 32, 16, i32_32x32x16_i8, bit_cast<long>)
  CKTUNE_MFMA(int8, 16, 32, i32_16x16x32_i8, bit_cast<long>)
#define CKTUNE_FLOAT8(First, Second)                                            \
  if constexpr (kSame<F, Second>) {                                             \
    CKTUNE_MFMA(First, 32, 16, f32_32x32x16_##First##_##Second, bit_cast<long>) \
    CKTUNE_MFMA(First, 16, 32, f32_16x16x32_##First##_##Second, bit_cast<long>) \
  }
  CKTUNE_FLOAT8(fp8, fp8)
  CKTUNE_FLOAT8(fp8, bf8)
  CKTUNE_FLOAT8(bf8, fp8)
  CKTUNE_FLOAT8(bf8, bf8)
#endif
#if defined(__gfx950__)
  CKTUNE_MFMA(fp16, 32, 16, f32_32x32x16_f16, as<_Float16>)
  CKTUNE_MFMA(fp16, 16, 32, f32_16x16x32_f16, as<_Float16>)
  CKTUNE_MFMA(bf16, 32, 16, f32_32x32x16_bf16, as<__bf16>)
  CKTUNE_MFMA(bf16, 16, 32, f32_16x16x32_bf16, as<__bf16>)
  CKTUNE_MFMA(int8, 32, 32, i32_32x32x32_i8, as<int>)
  CKTUNE_MFMA(int8, 16, 64, i32_16x16x64_i8, as<int>)
  // Format 0 is fp8 and 1 is bf8. Scales that are the constant 0 select the unscaled instruction.
  constexpr int kFormatA = kSame<E, bf8>, kFormatB = kSame<F, bf8>;
  if constexpr (kSide == 32 && kStep == 64) {
    return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(as<int>(a), as<int>(b), c, kFormatA,
                                                           kFormatB, 0, 0, 0, 0);
  }
  if constexpr (kSide == 16 && kStep == 128) {
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(as<int>(a), as<int>(b), c, kFormatA,
                                                            kFormatB, 0, 0, 0, 0);
  }
#endif
#endif
}

// Lane l holds line l % kSide of both operands, and the lanes of one line divide K among them.
// Each takes a contiguous share, which is not always the hardware's order of K; but the order is
// the same for A and B, so it cancels.
//
// The operands go in swapped, so the hardware computes the transpose. A lane's sums then lie along
// a row of C, and can be stored together.
template <class E>
struct AmdInstruction {
#if defined(__GFX11__)
  static constexpr int kShares = 1, kRun = 1;  // The upper half of the wave repeats the lower.
#elif defined(__GFX12__)
  static constexpr int kShares = 2, kRun = 8;
#else
  static constexpr int kShares = 64 / kWarpSide, kRun = 4;
#endif
  static constexpr int kGroups = kWaveSize / kWarpSide;
  static constexpr int kSums = kWarpSide / kGroups;
  static constexpr int kShareBytes = kWarpDepth * sizeof(E) / kShares;
  static constexpr int kSteps = kWarpDepth / kInstructionDepth;
  using Sums = typename VectorOf<Sum, kSums>::Type;
  using AFragment = Words<kShareBytes>;
  using BFragment = AFragment;

  template <class Tile>
  CKTUNE_INLINE static AFragment read_a(Tile tile, u32 line, u32 byte, u32 lane) {
    return tile.template read<kShareBytes>(line + lane % kWarpSide,
                                           byte + lane / kWarpSide % kShares * kShareBytes);
  }

  template <class Tile>
  CKTUNE_INLINE static BFragment read_b(Tile tile, u32 line, u32 byte, u32 lane) {
    return read_a(tile, line, byte, lane);
  }

  // One of the kSteps instructions of multiply().
  CKTUNE_INLINE static void multiply_part(Sums& sums, AFragment a, BFragment b, int part) {
    using Parts = Pack<Words<kShareBytes / kSteps>, kSteps>;
    sums = matrix_instruction<BElement, E, kWarpSide, kInstructionDepth>(
        bit_cast<Parts>(b).at[part], bit_cast<Parts>(a).at[part], sums);
  }

  CKTUNE_INLINE static void multiply(Sums& sums, AFragment a, BFragment b) {
    CKTUNE_UNROLL
    for (int part = 0; part < kSteps; ++part) multiply_part(sums, a, b, part);
  }

  CKTUNE_INLINE static u32 row(u32 lane, int) { return lane % kWarpSide; }
  CKTUNE_INLINE static u32 column(u32 lane, int sum) {
    return (sum / kRun * kGroups + lane / kWarpSide) * kRun + sum % kRun;
  }
};

template <class E>
using MatrixInstruction = AmdInstruction<E>;

CKTUNE_INLINE void keep_order() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_sched_barrier(0);
}

// A barrier for pacing only: it orders no memory.
CKTUNE_INLINE void align_waves() {
  __builtin_amdgcn_sched_barrier(0);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_sched_barrier(0);
}

template <int kPriority>
CKTUNE_INLINE void set_wave_priority() {
  __builtin_amdgcn_s_setprio(kPriority);
}

}  // namespace tile
