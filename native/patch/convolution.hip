// Convolutions of few channels: depthwise, small groups, and a network's stem. An implicit GEMM
// loads each pixel once for every tap, and fills little of a matrix instruction with it. Here a
// block loads a patch of the input once, and the instruction reads its windows where they lie.
//
// The source is compiled for one convolution, at any batch size, so all its geometry is constant.
// cktune/kernels/patch/ defines the constants ahead of this file.
#include "common/reflection.h"
#include "common/relayout.h"
#include "patch/filtering.h"
#include "patch/gradient.h"

CKTUNE_DATA reflect::Instance cktune_instance =
    reflect::Instance("patch")
        .with("dtype", reflect::type_name<Element>())
        .with_layout(!CKTUNE_WEIGHT_GRADIENT, kBackwardData)
        .with("pipeline", "patch")
        .with("tile", reflect::Shape{kMostHigh, kMostWide, kMostChannels})
        .with("footprint", reflect::Shape{kPositionsHigh, kPositionsWide, 1})
        .with("wave", reflect::Shape{kWaves, 1, 1})
        .with("warp", reflect::Shape{kWarpSide, kWarpSide, kWarpDepth})
        .with("stages", kStages)
        .with("dependent_launch", !kDependentLaunch ? "off"
                                  : kReleaseEarly   ? "early"
                                                    : "late");
