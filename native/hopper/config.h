// The config struct that the Hopper building blocks are templates on.
//
// M and rows, N and columns are wgmma's: M comes in multiples of 64, and N in multiples of 8.
#pragma once
#include "common/platform.h"

namespace hopper {

// A convolution, like a fused epilogue, is a property of the whole source: see common/window.h.
#if defined(CKTUNE_CONVOLUTION)
constexpr bool kConvolution = true;
#else
constexpr bool kConvolution = false;
#endif

// What a kernel chooses. It derives from this struct and redeclares what differs. To use
// hopper/main_loop.h it also adds the instruction, which takes two shared-memory descriptors:
//   static void wgmma(Sum (&sums)[kWgmmaN / 2], u64 rows, u64 columns, bool accumulate);
struct DefaultChoices {
  // Operands.
  using RowElement = fp16;
  using ColumnElement = fp16;
  using Sum = fp32;
  using Result = fp16;
  static constexpr bool kFloat8 = false;
  // The instruction sums in int32. Its sums then become Sums, to be scaled.
  static constexpr bool kConvertsIntegers = false;
  // The rows are the problem's N, so that a small M wastes little.
  static constexpr bool kSwapped = false;
  static constexpr bool kRowsKMajor = true;
  static constexpr bool kColumnsKMajor = true;

  // The tile. Cooperative consumers divide its rows, or with kWarpgroupsN its columns. Ping-pong
  // ones take whole tiles in turn, so that one's epilogue overlaps the other's multiplications.
  static constexpr int kTileM = 64;
  static constexpr int kWgmmaN = 64;  // The columns of one warpgroup.
  static constexpr int kTileK = 64;
  static constexpr int kConsumers = 1;  // Warpgroups that multiply.
  static constexpr int kWarpgroupsN = 1;
  static constexpr bool kPingPong = false;

  // The main loop. See hopper/promoting_loop.h for the last two.
  static constexpr int kStages = 2;
  static constexpr int kPromotionBuffers = 0;
  static constexpr bool kInterwave = false;

  // For a convolution, as in hopper/halo.h: its filter's width less one, or zero.
  static constexpr int kHalo = 0;

  // Block scales, as in hopper/block_scales.h. There are none unless they take some bytes.
  static constexpr int kScaleBytes = 0;  // For each stage.
  static constexpr int kScaleSegment = 128;
  // With hopper/scale_products.h, the most blocks of B that a tile meets. Otherwise zero.
  static constexpr int kScaleProducts = 0;

  // Rows that are quantised weights, as in hopper/weight_blocks.h. RowElement is what they become,
  // and the instruction then takes a Fragment in place of the rows' descriptor.
  static constexpr int kWeightBits = 0;
  static constexpr bool kMicroscaled = false;  // MXFP4.
  static constexpr int kScaleGroups = 1;       // In 128 of K.
  static constexpr bool kZeroPoints = false;

  // The schedule.
  static constexpr int kClusterM = 1;
  static constexpr int kClusterN = 1;
  static constexpr int kStripUnits = 1;  // The height of a strip in the rasterisation order.
  static constexpr bool kPersistent = false;
  static constexpr bool kStreamK = false;
  static constexpr int kSplitK = 1;
  static constexpr bool kSplitInMemory = false;  // Otherwise a cluster holds all the slices.
  static constexpr bool kDependentLaunch = false;

  // The epilogue.
  static constexpr bool kStagedStore = false;  // Through shared memory and TMA.
  static constexpr int kStoreColumns = 16;     // The width of a staging buffer.
  static constexpr int kStoreBuffers = 1;      // For each warp.
  static constexpr int kEpilogueBytes = 0;     // Shared memory between the stages and the barriers.

  // The launch.
  static constexpr int kThreads = 160;
  static constexpr int kSharedBytes = 0;
  static constexpr bool kReleaseEarly = false;  // The next kernel may start as soon as this has.

  // These concern only the kernels in hopper/grouped.hip.
  static constexpr int kWidthStep = 16;  // Between the wgmmas that a tile chooses from.
  static constexpr int kTokenBox = 8;    // The tokens in one TMA load.
  static constexpr int kResident = 1;    // Blocks on a multiprocessor.
  static constexpr bool kBiased = false;
  // The epilogue's buffers are a tile's last stage, which multiply() therefore does not release.
  static constexpr bool kKeepsLastStage = false;

  // And these only the kernel in hopper/gemm.hip.
  static constexpr int kPrefetchSteps = 0;   // Of B, into L2.
  static constexpr bool kPlaced = false;     // Only for the instance string.
  static constexpr bool kAllStages = false;  // Likewise: kStages is the most that fit.
};

// The choices, and what follows from them.
template <class Choices>
struct KernelConfig : Choices {
  static constexpr int kTileN = Choices::kWarpgroupsN * Choices::kWgmmaN;
  static constexpr bool kBlockScaled = Choices::kScaleBytes > 0;
  // Whether the epilogue may be given scales: one for each operand, or for each row and column.
  static constexpr bool kScalesSums =
      (Choices::kFloat8 && !kBlockScaled) || Choices::kConvertsIntegers;
  // As in hopper/transposing_loop.h. The instruction then takes a Fragment for the rows.
  static constexpr bool kTransposesRows =
      kSame<typename Choices::RowElement, tf32> && !Choices::kRowsKMajor;
  // The warpgroups and the warps that share one tile.
  static constexpr int kTileConsumers = Choices::kPingPong ? 1 : Choices::kConsumers;
  static constexpr int kTileWarps = 4 * kTileConsumers;
  static constexpr int kWarpgroupsM = kTileConsumers / Choices::kWarpgroupsN;

  // What a stage holds of each operand: with a halo, more lines of pixels, and a slab for each tap.
  static constexpr int kHaloLines = Choices::kHalo ? 8 : 0;
  static constexpr int kFilterDepth = (Choices::kHalo + 1) * Choices::kTileK;
  static constexpr int kRowExtent = Choices::kTileM + (Choices::kSwapped ? 0 : kHaloLines);
  static constexpr int kColumnExtent = kTileN + (Choices::kSwapped ? kHaloLines : 0);
  static constexpr int kRowDepth = Choices::kSwapped ? kFilterDepth : Choices::kTileK;
  static constexpr int kColumnDepth = Choices::kSwapped ? Choices::kTileK : kFilterDepth;

  // How many wgmmas cover a warpgroup's rows. For groups, see hopper/accumulators.h.
  static constexpr int kMmasM = Choices::kTileM / (64 * kWarpgroupsM);
  static constexpr int kGroupsPerMma = Choices::kWgmmaN / 8;
  static constexpr int kGroups = kMmasM * kGroupsPerMma;

  static constexpr int kMulticastBlocks = Choices::kClusterM * Choices::kClusterN;
  static constexpr bool kSplitInCluster = Choices::kSplitK > 1 && !Choices::kSplitInMemory;
  static constexpr int kClusterBlocks = kMulticastBlocks * (kSplitInCluster ? Choices::kSplitK : 1);

  static_assert(Choices::kHalo <= kHaloLines);
  static_assert(kTileConsumers % Choices::kWarpgroupsN == 0);
  static_assert(Choices::kTileM % (64 * kWarpgroupsM) == 0 && Choices::kWgmmaN % 8 == 0);
};

}  // namespace hopper
