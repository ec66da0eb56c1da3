// The parts of an instance that every supported release of CK spells alike. The key's constants
// come ahead of this file.
#pragma once

namespace cktune {

using Shape = ck_tile::TileGemmShape<ck_tile::sequence<kTileM, kTileN, kTileK>,
                                     ck_tile::sequence<kWavesM, kWavesN, kWavesK>,
                                     ck_tile::sequence<kWarpM, kWarpN, kWarpK>>;

// tile_engine's order of tiles.
constexpr int kTileGroups = 8, kRowsInGroup = 4;
using Partitioner = ck_tile::GemmSpatiallyLocalTilePartitioner<Shape, kTileGroups, kRowsInGroup>;

constexpr bool kTransposeC = false, kStructuredSparsity = false, kRawStore = true;
using Traits =
    ck_tile::TileGemmUniversalTraits<kPadM, kPadN, kPadK, kDoubleBuffer, ALayout, BLayout, RowMajor,
                                     kTransposeC, kStructuredSparsity, kPersistent>;

constexpr int kThreads = kWavesM * kWavesN * kWavesK * CKTUNE_WAVE_SIZE;

// Split-K adds each slice's product into C.
constexpr auto kStore =
    kSplitK > 1 ? ck_tile::memory_operation_enum::atomic_add : ck_tile::memory_operation_enum::set;

// It says how the main loop ends for a number of steps along K.
using Loop =
    PipelineBase<ck_tile::UniversalGemmPipelineProblem<AType, BType, AccType, Shape, Traits>>;

}  // namespace cktune
