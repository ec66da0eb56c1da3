// The GEMM's passes that copy an operand into the workspace, in a form that TMA and wgmma can take.
#pragma once
#include "hopper/gemm_config.h"
#include "hopper/instructions.h"

namespace hopper {

// The lines of a matrix, or of a batch of them. Lengths are in bytes.
struct Packing {
  const u8* source;
  u8* workspace;
  i64 offset, source_pitch, packed_pitch;
  i64 lines, length, matrix_lines;
};

constexpr int kPackingThreads = 256;

CKTUNE_INLINE u64 begin_packing() {
  if constexpr (Config::kDependentLaunch) {
    release_next_kernel();
    wait_for_previous_kernel();
  }
  return u64{blockIdx.x} * kPackingThreads + threadIdx.x;
}

// A thread makes 16 aligned bytes out of the two aligned vectors that they lie in. Whatever lands
// past a line's end is outside the tensor map.
CKTUNE_KERNEL_OF(kPackingThreads) realign(const __grid_constant__ Packing p) {
  const u64 index = begin_packing(), vectors = (p.length + 15) / 16;
  const i64 line = index / vectors, place = (index - line * vectors) * 16;
  if (line >= p.lines) return;
  const i64 at = line * p.source_pitch + place;
  u8* to = p.workspace + p.offset + line * p.packed_pitch + place;
  if (at < 16 || at + 32 > (p.lines - 1) * p.source_pitch + p.length) {
    CKTUNE_NO_UNROLL
    for (int i = 0; i < 16 && place + i < p.length; ++i)
      *global_place<u8>(to + i) = *global_place<u8>(p.source + at + i);
    return;
  }
  const u32 skew = reinterpret_cast<u64>(p.source + at) % 16;
  const uint4* from = reinterpret_cast<const uint4*>(p.source + at - skew);
  const uint4 low = *global_place<uint4>(from), high = *global_place<uint4>(from + 1);
  u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  CKTUNE_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = skew & 8 ? words[i + 2] : words[i];
  CKTUNE_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = skew & 4 ? words[i + 1] : words[i];
  CKTUNE_UNROLL
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
  *global_place<uint4>(to) = {words[0], words[1], words[2], words[3]};
}
CKTUNE_EXPORT(realign)

#if CKTUNE_TRANSPOSES
// wgmma transposes only 16-bit types. Four neighbouring threads gather 128 bytes down the lines, in
// two turns of 16 each. So a warp's store writes whole sectors, and it completes whole cache lines.
CKTUNE_KERNEL_OF(kPackingThreads) transpose(const __grid_constant__ Packing p) {
  using Element = Config::RowElement;
  constexpr int kCount = 16 / sizeof(Element), kSharers = 4, kTurns = 2;
  constexpr int kRun = kTurns * kSharers * kCount;
  struct alignas(16) Vector {
    Element at[kCount];
  };
  const u64 index = begin_packing(), width = p.length / sizeof(Element);
  const u64 piece = index / kSharers, runs = ceil_div<u64>(p.matrix_lines, kRun);
  const i64 place = piece % width, batch = piece / width / runs;
  const i64 first = piece / width % runs * kRun + index % kSharers * kCount;
  if (batch * p.matrix_lines >= p.lines) return;
  const u8* from = p.source + batch * p.matrix_lines * p.source_pitch + place * sizeof(Element);
  Vector vectors[kTurns] = {};
  CKTUNE_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    CKTUNE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const i64 line = first + turn * kSharers * kCount + i;
      if (line < p.matrix_lines)
        vectors[turn].at[i] = *global_place<Element>(from + line * p.source_pitch);
    }
  }
  u8* to = p.workspace + p.offset + (batch * width + place) * p.packed_pitch;
  CKTUNE_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const i64 line = first + turn * kSharers * kCount;
    if (line < p.matrix_lines) *global_place<Vector>(to + line * sizeof(Element)) = vectors[turn];
  }
}
CKTUNE_EXPORT(transpose)
#endif

}  // namespace hopper
