// C = alpha * A W^T + beta * C in fp16, through square tiles of shared memory.
// It knows nothing of cktune, and builds with nvcc or hipcc.
#if defined(__HIP__)
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#endif
#include <cstddef>

template <int TILE>
__global__ void tiled_gemm(int m, int n, int k, float alpha, const half* a, size_t lda,
                           const half* w, size_t ldw, float beta, half* c, size_t ldc) {
  __shared__ float a_tile[TILE][TILE + 1], w_tile[TILE][TILE + 1];
  const int x = threadIdx.x, y = threadIdx.y;
  const int row = blockIdx.y * TILE + y, first_column = blockIdx.x * TILE;
  float sum = 0;
  for (int start = 0; start < k; start += TILE) {
    const int depth = start + x;
    a_tile[y][x] = row < m && depth < k ? __half2float(a[row * lda + depth]) : 0;
    w_tile[y][x] =
        first_column + y < n && depth < k ? __half2float(w[(first_column + y) * ldw + depth]) : 0;
    __syncthreads();
    for (int i = 0; i < TILE; ++i) sum += a_tile[y][i] * w_tile[x][i];
    __syncthreads();
  }
  if (row < m && first_column + x < n) {
    half& out = c[row * ldc + first_column + x];
    out = __float2half(alpha * sum + (beta != 0 ? beta * __half2float(out) : 0));
  }
}
