// A small kernel made of the Hopper building blocks, with a schedule of its own: a block takes all
// the tiles of one column, as it might take those of one group. Its arguments are the GEMM's.
#include "hopper/epilogue.h"
#include "hopper/main_loop.h"

namespace hopper {

using Config = KernelConfig<KeyChoices<DefaultChoices>>;
using Ring = StageRing<Config>;

// Another config in the same source, whose stages hold operands of two widths.
struct MixedChoices : DefaultChoices {
  using RowElement = int8;
  static constexpr int kTileK = 128;
};
static_assert(StageRing<KernelConfig<MixedChoices>>::kStageBytes == 64 * 128 * (1 + 2));

struct ColumnScheduler {
  int column = blockIdx.x * Config::kTileN;
};

CKTUNE_KERNEL_OF(160)
gemm(const __grid_constant__ TensorMap row_map, const __grid_constant__ TensorMap column_map,
     const __grid_constant__ TensorMap, u8*, const __grid_constant__ Output<Config> c,
     const __grid_constant__ Extent extent) {
  extern __shared__ __align__(1024) u8 shared[];
  Ring ring{u32(__cvta_generic_to_shared(shared))};
  const ColumnScheduler scheduler;
  if (scheduler.column >= extent.columns) return;
  if (threadIdx.x < Config::kStages) {
    ring.barrier(threadIdx.x).initialise(1);
    ring.barrier(Config::kStages + threadIdx.x).initialise(Config::kTileWarps);
    Barrier::publish_initialisation();
  }
  __syncthreads();

  const int steps = ceil_div(extent.depth, Config::kTileK);
  const int warp = threadIdx.x / 32;
  for (int row = 0; row < extent.rows; row += Config::kTileM) {
    if (warp < 4) {
      Accumulators<Config> sums;
      multiply<Config>(sums, scheduler, ring, WarpgroupOffset<Config>(0), steps, [] {});
      DirectStore<Config>(c, extent, {0, row + 16 * warp, scheduler.column}).store(sums);
    } else if (lane() == 0) {
      const Ring::RowTile rows{row_map, 0};
      const Ring::ColumnTile columns{column_map, 0};
      for (int k = 0; k < extent.depth; k += Config::kTileK) {
        ring.empty().wait(ring.phase ^ 1);
        ring.full().arrive_and_expect(extent.step_bytes);
        rows.load(ring.row_tile(), row, k, 0, {}, ring.full());
        columns.load(ring.column_tile(), scheduler.column, k, 0, {}, ring.full());
        ring.advance();
      }
    }
  }
}
CKTUNE_EXPORT(gemm)

}  // namespace hopper
