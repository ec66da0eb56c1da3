// What the stand-in runtime runs in place of a CK Tile instance of fp16, in layout rcr.
//
// It reads CK's own struct of arguments, as the pinned headers lay it out, and computes only the
// tiles that the grid covers. So a wrong argument or a wrong grid gives a wrong product. The test
// defines kTile, kPersistent and kLog, the file to which each launch adds a line.
#include <algorithm>
#include <cstdint>
#include <cstdio>

using Half = _Float16;

struct Launch {
  long long blocks, threads, unread[5], blocks_z;
};

struct Arguments {
  const Half *a, *b;
  char no_d_tensors;
  Half* c;
  std::int32_t m, n, k, lda, ldb;
  char no_d_strides;
  std::int32_t ldc, slices;
};

static void multiply_tile(const Arguments& x, int row, int column, int slice) {
  const int depth = x.k / x.slices;
  for (int i = row; i < std::min(row + kTile, x.m); ++i) {
    for (int j = column; j < std::min(column + kTile, x.n); ++j) {
      float sum = 0;
      for (int p = slice * depth; p < (slice + 1) * depth; ++p) {
        sum += float(x.a[i * x.lda + p]) * float(x.b[j * x.ldb + p]);
      }
      Half& out = x.c[i * x.ldc + j];
      out = x.slices > 1 ? Half(float(out) + float(Half(sum))) : Half(sum);
    }
  }
}

#pragma GCC visibility push(default)

extern "C" const char* cktune_gemm(void* const* arguments, const Launch* launch) {
  const Arguments& x = *static_cast<const Arguments*>(arguments[0]);
  std::FILE* log = std::fopen(kLog, "a");
  std::fprintf(log, "grid %lld 1 %lld, block %lld, sizes %d %d %d, strides %d %d %d, slices %d\n",
               launch->blocks, launch->blocks_z, launch->threads, x.m, x.n, x.k, x.lda, x.ldb,
               x.ldc, x.slices);
  std::fclose(log);
  const int across = (x.n + kTile - 1) / kTile, tiles = (x.m + kTile - 1) / kTile * across;
  if (launch->blocks > tiles) return "the grid has more blocks than C has tiles";
  for (int slice = 0; slice < launch->blocks_z; ++slice) {
    for (int tile = 0; tile < (kPersistent ? tiles : launch->blocks); ++tile) {
      multiply_tile(x, tile / across * kTile, tile % across * kTile, slice);
    }
  }
  return nullptr;
}

extern "C" const char* cktune_clear(void* const* arguments, const Launch* launch) {
  Half* c = *static_cast<Half**>(arguments[0]);
  const auto size = [&](int index) { return *static_cast<std::uint32_t*>(arguments[index]); };
  const long long m = size(1), n = size(2), ldc = size(3);
  for (long long i = 0; i < std::min(m * n, launch->blocks * launch->threads); ++i) {
    c[i / n * ldc + i % n] = 0;
  }
  return nullptr;
}

#pragma GCC visibility pop
