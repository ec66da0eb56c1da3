// A cache tile in fp32: the panels of one step of K, the sums, and their multiplication.
#pragma once
#include "cpu/vectors.h"

namespace cpu {

constexpr int kVectors = kRegisterColumns / kLanes;
static_assert(kRegisterColumns % kLanes == 0 && kDepth % kLanes == 0);
static_assert(kRows % kRegisterRows == 0 && kColumns % kRegisterColumns == 0);

// One more cache line than a power of two, so that rows fall into different cache sets.
constexpr int kRowPitch = kDepth + 16;

struct alignas(64) Scratch {
  float b[kColumns / kRegisterColumns][kDepth][kRegisterColumns];
  float sums[kRows][kColumns];
  float a[kRows + kLanes][kRowPitch];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

__attribute__((noinline)) static void multiply_registers(float* sums, const float* a,
                                                         const float* b, int depth,
                                                         bool accumulate) {
  Vector tile[kRegisterRows][kVectors] = {};
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; ++k) {
    Vector line[kVectors];
    CKTUNE_UNROLL
    for (int v = 0; v < kVectors; ++v) line[v] = load(b + k * kRegisterColumns + v * kLanes);
    CKTUNE_UNROLL
    for (int row = 0; row < kRegisterRows; ++row) {
      CKTUNE_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[row][v] += a[row * kRowPitch + k] * line[v];
    }
  }
  CKTUNE_UNROLL
  for (int row = 0; row < kRegisterRows; ++row) {
    CKTUNE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* place = sums + row * kColumns + v * kLanes;
      store(place, accumulate ? load(place) + tile[row][v] : tile[row][v]);
    }
  }
}

CKTUNE_INLINE void multiply_panels(Scratch& scratch, int rows, int columns, int depth,
                                   bool accumulate) {
  for (int column = 0; column < columns; column += kRegisterColumns) {
    for (int row = 0; row < rows; row += kRegisterRows) {
      multiply_registers(&scratch.sums[row][column], scratch.a[row],
                         scratch.b[column / kRegisterColumns][0], depth, accumulate);
    }
  }
}

}  // namespace cpu
