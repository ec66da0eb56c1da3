// A grouped GEMM, or an expert layer's two products between its sort and its sum.
// cktune/kernels/hopper_grouped/ defines KeyChoices, and any gate, ahead of this file, and puts the
// passes of experts/ after it.
#include "hopper/gemm_config.h"
#include "hopper/grouped.h"
#include "hopper/repack_weights.h"

namespace hopper {

using Element = Config::ColumnElement;

struct PlainConfig : Config {
  static constexpr bool kGated = false;
};

CKTUNE_KERNEL_RESIDENT(Config::kThreads, Config::kResident)
product(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap tokens,
        int depth, const __grid_constant__ GroupedOutput<Element> output,
        const __grid_constant__ experts::RowTiles token_tiles) {
  GroupedProduct<PlainConfig, SortedTokens>{weights, {tokens, depth}, output, token_tiles}.run();
}
CKTUNE_EXPORT(product)

#if CKTUNE_EXPERT_LAYER
struct GatedConfig : Config {
  static constexpr bool kGated = true;

  CKTUNE_INLINE static float gate(float g, float u) { return gated(g, u); }
};

CKTUNE_KERNEL_RESIDENT(Config::kThreads, Config::kResident)
gated_product(const __grid_constant__ TensorMap weights,
              const __grid_constant__ GatheredTokens<Element> input,
              const __grid_constant__ GroupedOutput<Element> output,
              const __grid_constant__ experts::RowTiles token_tiles) {
  GroupedProduct<GatedConfig, GatheredTokens<Element>>{weights, input, output, token_tiles}.run();
}
CKTUNE_EXPORT(gated_product)
#endif

}  // namespace hopper
