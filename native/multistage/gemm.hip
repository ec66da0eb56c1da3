// The multistage GEMM: a ring of shared-memory stages that asynchronous copies keep full. It takes
// any alignment and layout in one launch, with tiles down to a single instruction, so it serves the
// problems that are bound by memory or latency: matrix-vector products, deep reductions, a short K
// and batches of small matrices. With large tiles it is also the kernel for fp32. A 1x1
// convolution is such a product too, with channels first or last.
//
// cktune/kernels/multistage/ defines the constants ahead of this file.
#include "common/reflection.h"
#include "common/split_k.h"
#include "multistage/epilogue.h"
#include "multistage/operand.h"
#if CKTUNE_FMA
#include "multistage/fma_wave.h"
#else
// Each include is written in only where it first appears, so what both need comes ahead of them.
#include "multistage/fragments.h"
#if CKTUNE_FP64
#include "multistage/fp64_wave.h"
#else
#include "multistage/matrix_wave.h"
#endif
#endif

namespace multistage {

constexpr int kStageBytes = OperandA::Tile::kBytes + OperandB::Tile::kBytes;
static_assert(kStages * kStageBytes <= kSharedBytes);
static_assert(kThreads == kWavesM * kWavesN * kWavesK * kWaveSize);

struct Sizes {
  u32 m, n, k;
  u32 slices, slice_depth;  // How K is split among blocks. The depth is a multiple of kDepth.
#if CKTUNE_SUMS_BATCH
  u32 matrix_k;
#endif
};

#if CKTUNE_SUMS_BATCH

// A weight gradient with channels first is the sum of a batch of products. So K runs through all
// the matrices, and each one's own is rounded up to whole steps.
template <class Plain>
struct Chained {
  Input input;
  u32 size, first, matrix_k;

  CKTUNE_INLINE u32 padded_k() const { return ceil_div<u32>(matrix_k, kDepth) * kDepth; }

  CKTUNE_INLINE Plain matrix_at(u32 k) const { return Plain(input, k / padded_k(), size, first); }

  CKTUNE_INLINE void copy(typename Plain::Tile tile, u32 k, u32) const {
    matrix_at(k).copy(tile, k % padded_k(), matrix_k);
  }

  CKTUNE_INLINE bool realign(typename Plain::Tile tile, u32 k, u32) const {
    return matrix_at(k).realign(tile, k % padded_k(), matrix_k);
  }

  CKTUNE_INLINE void prefetch(u32 k, u32) const { matrix_at(k).prefetch(k % padded_k(), matrix_k); }
};

#endif

CKTUNE_INLINE void multiply_stage(Wave& wave, u32 stage) {
  constexpr int kTurn = kWavesK * kWarpDepth;
  const OperandA::Tile a{stage * kStageBytes};
  const OperandB::Tile b{stage * kStageBytes + OperandA::Tile::kBytes};
  CKTUNE_NO_UNROLL
  for (int first = 0; first < kDepth; first += kUnrolledTurns * kTurn) {
    CKTUNE_UNROLL
    for (int turn = 0; turn < kUnrolledTurns; ++turn) {
      wave.multiply(a, b, first + turn * kTurn + wave.layer * kWarpDepth);
    }
  }
}

template <class A, class B>
CKTUNE_INLINE void realign_stage(const A& a, const B& b, u32 stage, u32 k, u32 end) {
  const bool changed_a = a.realign({stage * kStageBytes}, k, end);
  const bool changed_b = b.realign({stage * kStageBytes + OperandA::Tile::kBytes}, k, end);
  if (changed_a || changed_b) block_sync();
}

// The copies run kStages - 1 steps ahead of the multiplications.
template <class A, class B>
CKTUNE_INLINE void run_main_loop(Wave& wave, const A& a, const B& b, u32 begin, u32 end) {
  const int steps = ceil_div<u32>(end - begin, kDepth);
  u32 filled = 0, drained = 0;
  CKTUNE_NO_UNROLL
  for (int ahead = 0; ahead < steps + kStages - 1; ++ahead) {
    const bool multiplies = ahead >= kStages - 1;
    if (multiplies) {
      wait_for_copies<kStages - 2>();
      block_sync();
    }
    if (ahead < steps) {
      const u32 k = begin + ahead * kDepth;
      a.copy({filled * kStageBytes}, k, end);
      b.copy({filled * kStageBytes + OperandA::Tile::kBytes}, k, end);
      filled = filled + 1 == kStages ? 0 : filled + 1;
    }
    commit_copies();
    if (multiplies) {
      realign_stage(a, b, drained, begin + (ahead - (kStages - 1)) * kDepth, end);
      multiply_stage(wave, drained);
      drained = drained + 1 == kStages ? 0 : drained + 1;
    }
  }
}

CKTUNE_KERNEL_RESIDENT(kThreads, kResidentBlocks)
gemm(Input a_input, Input b_input, Destination c, float* partials, Sizes sizes) {
  const split_k::Work work = split_k::locate(block_index(), sizes.m, sizes.n, sizes.slices);
#if CKTUNE_SUMS_BATCH
  const Chained<OperandA> a{a_input, sizes.m, work.row, sizes.matrix_k};
  const Chained<OperandB> b{b_input, sizes.n, work.column, sizes.matrix_k};
#else
  const OperandA a(a_input, work.batch, sizes.m, work.row);
  const OperandB b(b_input, work.batch, sizes.n, work.column);
#endif
  const u32 begin = work.slice * sizes.slice_depth;
  const u32 end = begin + smaller(sizes.slice_depth, sizes.k - begin);
  if constexpr (kDependentLaunch) {
    CKTUNE_NO_UNROLL
    for (u32 k = begin; k < smaller<u32>(end, begin + kPrefetchSteps * kDepth); k += kDepth) {
      a.prefetch(k, end);
      b.prefetch(k, end);
    }
    wait_for_previous_kernel();
  }

  Wave wave;
  run_main_loop(wave, a, b, begin, end);
  if constexpr (kDependentLaunch) release_next_kernel();

  block_sync();
  wave.for_each_run([&](u32 row, u32 column, auto run) {
    store_shared(SharedSums::at(wave.layer, row, column), run);
  });
  block_sync();
  const u32 rows = smaller<u32>(sizes.m - work.row, kRows);
  const u32 columns = smaller<u32>(sizes.n - work.column, kColumns);
  if (kSplitK > 1 && sizes.slices > 1) {
    const i64 line = split_k::first_line(work, sizes.m, sizes.slices);
    store_tile(Partials{partials + line * sizes.n + work.column, sizes.n}, rows, columns);
  } else {
    store_tile(c.from(work.batch, work.row, work.column), rows, columns);
  }
}
CKTUNE_EXPORT(gemm)

CKTUNE_DATA reflect::Instance cktune_instance =
    reflect::Instance("multistage")
        .with("dtype", reflect::type_name<Element>())
        .with_layout(kKeyARowMajor, kKeyBRowMajor)
        .with("pipeline", "multistage")
        .with("out_dtype", reflect::type_name<Stored>())
        .with("tile", reflect::Shape{kRows, kColumns, kDepth})
        .with("warp", reflect::Shape{kWarpRows, kWarpColumns, kWarpDepth})
        .with("wave", reflect::Shape{kWavesM, kWavesN, kWavesK})
        .with("split_k", kSplitK)
        .with("stages", kStatedStages)
        .with("dependent_launch", kDependentLaunch ? "late" : "off")
        .with("prefetch", kPrefetchSteps);

}  // namespace multistage
