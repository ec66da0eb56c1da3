// CK Tile's headers, and the names that every source of the ck provider uses.
#pragma once
#include <hip/hip_runtime.h>

#include <cassert>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>

// CK's host code asks HIP which GPU it has. These answer for the target of the compilation
// instead, so that planning a launch needs neither a GPU nor the HIP runtime.
namespace cktune {

inline hipError_t get_device(int* device) {
  *device = 0;
  return hipSuccess;
}

inline hipError_t get_device_properties(hipDeviceProp_t* properties, int) {
  *properties = {};
  std::strcpy(properties->gcnArchName, CKTUNE_ARCH);
  properties->major = CKTUNE_ARCH_MAJOR;
  properties->warpSize = CKTUNE_WAVE_SIZE;
  return hipSuccess;
}

}  // namespace cktune

#undef hipGetDeviceProperties
#define hipGetDevice cktune::get_device
#define hipGetDeviceProperties cktune::get_device_properties

#include <ck_tile/core.hpp>
#include <ck_tile/ops/epilogue.hpp>
#include <ck_tile/ops/gemm.hpp>

namespace cktune {

using RowMajor = ck_tile::tensor_layout::gemm::RowMajor;
using ColumnMajor = ck_tile::tensor_layout::gemm::ColumnMajor;
using NoTensors = ck_tile::tuple<>;

// What the planner is asked. planner.py has the same layout.
struct Request {
  void *a, *b, *c;
  std::int32_t m, n, k, lda, ldb, ldc;
};

}  // namespace cktune
