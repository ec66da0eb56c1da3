// A stand-in for cuBLASLt that computes fp32, bf16 and scaled fp8 products in host memory,
// column-major as the library is. It refuses an attribute whose number or size is not that of CUDA
// 13's cublasLt.h.
//
// It has one algorithm, with tiles 15, 20 and 23, which may split K. The heuristic offers tile 20
// whole, and split with its sums in C's type. Tile 23 is the fastest, and tile 15 loses a term.
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>

namespace {

constexpr int kSuccess = 0, kInvalid = 7, kNotSupported = 15;
constexpr int kFp32 = 0, kBf16 = 14, kFp8 = 28, kAlgorithm = 66;
using Sizes = std::map<int, size_t>;

const Sizes kDescSizes = {{3, 4},  {4, 4},  {7, 4},  {8, 8},  {17, 8},
                          {18, 8}, {20, 8}, {26, 4}, {31, 4}, {32, 4}};
const Sizes kLayoutSizes = {{5, 4}, {6, 8}};
const Sizes kPreferenceSizes = {{1, 8}, {5, 4}, {6, 4}, {7, 4}, {8, 4}};
const Sizes kConfigSizes = {{0, 4}, {1, 4}, {2, 4}, {3, 4}, {4, 4}, {5, 4}, {6, 4}, {7, 2}, {8, 2}};

bool fits(const Sizes& sizes, int attribute, size_t size) {
  return sizes.count(attribute) && sizes.at(attribute) == size;
}

// To nearest even, and saturating.
uint8_t nearest_fp8(float value) {
  const float size = std::fmin(std::fabs(value), 448);
  const int exponent = size < 0x1p-6f ? -6 : std::ilogb(size);
  const int code = 8 * (exponent + 6) + std::lrint(std::ldexp(size, 3 - exponent));
  return std::signbit(value) << 7 | code;
}

struct Object {
  std::map<int, int64_t> attributes;
  int type = 0;
  int64_t rows = 0, columns = 0, ld = 0;

  int64_t get(int attribute, int64_t otherwise = 0) const {
    return attributes.count(attribute) ? attributes.at(attribute) : otherwise;
  }

  int set(const Sizes& sizes, int attribute, const void* value, size_t size) {
    if (!fits(sizes, attribute, size)) return kInvalid;
    std::memcpy(&(attributes[attribute] = 0), value, size);
    return kSuccess;
  }

  float load(const void* data, int64_t index) const {
    if (type == kFp32) return static_cast<const float*>(data)[index];
    if (type == kFp8) {
      const int code = static_cast<const uint8_t*>(data)[index], exponent = code >> 3 & 15;
      const float size = exponent ? std::ldexp(8 + code % 8, exponent - 10) : code % 8 / 512.f;
      return code & 128 ? -size : size;
    }
    const uint32_t bits = uint32_t{static_cast<const uint16_t*>(data)[index]} << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }

  void store(void* data, int64_t index, float value) const {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    if (type == kFp32) {
      static_cast<float*>(data)[index] = value;
    } else if (type == kFp8) {
      static_cast<uint8_t*>(data)[index] = nearest_fp8(value);
    } else {
      static_cast<uint16_t*>(data)[index] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
  }

  float rounded(float value) const {
    float cell;
    store(&cell, 0, value);
    return load(&cell, 0);
  }
};

struct Algo {
  int32_t config[16];
  int tile() const { return config[1]; }
  int splits() const { return config[2]; }
  int reduction() const { return config[3]; }
};

struct Result {
  Algo algo;
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};
static_assert(sizeof(Result) == 96);

float tensor_scale(const Object* desc, int pointer) {
  const auto* scale = reinterpret_cast<const float*>(desc->get(pointer));
  return scale ? *scale : 1;
}

// VEC128_32F has the lines contiguous. BLK128x128_32F has K's blocks, padded to a multiple of 4.
float block_scale(const Object* desc, int pointer, int mode, int64_t line, int64_t lines, int64_t p,
                  int64_t k) {
  const auto* scales = reinterpret_cast<const float*>(desc->get(pointer));
  if (desc->get(mode) == 4) return scales[p / 128 * lines + line];
  if (desc->get(mode) == 5) return scales[line / 128 * ((k + 511) / 512 * 4) + p / 128];
  return tensor_scale(desc, pointer);
}

int create(Object** object) {
  *object = new Object;
  return kSuccess;
}

int destroy(Object* object) {
  delete object;
  return kSuccess;
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 130100; }
int cublasLtCreate(Object** handle) { return create(handle); }
int cublasLtDestroy(Object* handle) { return destroy(handle); }
int cublasLtMatmulDescCreate(Object** desc, int, int) { return create(desc); }
int cublasLtMatmulDescDestroy(Object* desc) { return destroy(desc); }
int cublasLtMatmulPreferenceCreate(Object** preference) { return create(preference); }
int cublasLtMatmulPreferenceDestroy(Object* preference) { return destroy(preference); }
int cublasLtMatrixLayoutDestroy(Object* layout) { return destroy(layout); }

int cublasLtMatrixLayoutCreate(Object** layout, int type, uint64_t rows, uint64_t columns,
                               int64_t ld) {
  *layout = new Object{{}, type, int64_t(rows), int64_t(columns), ld};
  return ld >= int64_t(rows) ? kSuccess : kInvalid;
}

int cublasLtMatmulDescSetAttribute(Object* desc, int attribute, const void* value, size_t size) {
  return desc->set(kDescSizes, attribute, value, size);
}

int cublasLtMatrixLayoutSetAttribute(Object* layout, int attribute, const void* value,
                                     size_t size) {
  return layout->set(kLayoutSizes, attribute, value, size);
}

int cublasLtMatmulPreferenceSetAttribute(Object* preference, int attribute, const void* value,
                                         size_t size) {
  return preference->set(kPreferenceSizes, attribute, value, size);
}

int cublasLtMatmulAlgoInit(Object*, int, int, int, int, int, int, int id, Algo* algo) {
  *algo = {{id, 0, 1}};
  return id == kAlgorithm ? kSuccess : kNotSupported;
}

int cublasLtMatmulAlgoConfigSetAttribute(Algo* algo, int attribute, const void* value,
                                         size_t size) {
  if (attribute == 0 || !fits(kConfigSizes, attribute, size)) return kInvalid;
  std::memcpy(&(algo->config[attribute] = 0), value, size);
  return kSuccess;
}

int cublasLtMatmulAlgoConfigGetAttribute(const Algo* algo, int attribute, void* value, size_t size,
                                         size_t* written) {
  if (!fits(kConfigSizes, attribute, size)) return kInvalid;
  std::memcpy(value, &algo->config[attribute], *written = size);
  return kSuccess;
}

int cublasLtMatmulAlgoCapGetAttribute(const Algo*, int attribute, uint32_t* values, size_t size,
                                      size_t* written) {
  const uint32_t tiles[] = {15, 20, 23, 24};
  if (attribute == 6 || attribute == 13) {
    *written = attribute == 6 ? sizeof tiles : 0;
    if (size) std::memcpy(values, tiles, *written);
    return kSuccess;
  }
  if (size != 4) return kInvalid;
  *values = attribute == 0 ? 1 : attribute >= 16 && attribute <= 19 ? 16 : 0;
  *written = 4;
  return kSuccess;
}

int cublasLtMatmulAlgoCheck(Object*, Object* desc, Object* a, Object* b, Object* c, Object*,
                            const Algo* algo, Result* result) {
  const bool a_transposed = desc->get(3), b_transposed = desc->get(4);
  if ((a_transposed ? a->columns : a->rows) != c->rows) return kInvalid;
  if ((b_transposed ? b->rows : b->columns) != c->columns) return kInvalid;
  const bool is_scaled = a->type == kFp8 && desc->get(17) && desc->get(31) != 3;
  if ((a->type != c->type && !is_scaled) || (c->type != kFp32 && c->type != kBf16))
    return kNotSupported;
  if (algo->tile() != 15 && algo->tile() != 20 && algo->tile() != 23) return kNotSupported;
  if ((algo->splits() > 1) != (algo->reduction() != 0)) return kNotSupported;
  result->workspace_bytes = algo->splits() > 1 ? 1024 : 0;
  result->status = kSuccess;
  result->waves = 0.5f * algo->splits();
  return kSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(Object* handle, Object* desc, Object* a, Object* b, Object* c,
                                   Object* d, Object* preference, int, Result* results,
                                   int* count) {
  const Algo offers[] = {{{kAlgorithm, 20, 1, 0}}, {{kAlgorithm, 20, 16, 1}}};
  *count = preference->get(5, 256) >= 16 ? 2 : 1;
  for (int i = 0; i < *count; ++i) {
    if (cublasLtMatmulAlgoCheck(handle, desc, a, b, c, d, &offers[i], &results[i])) {
      return kNotSupported;
    }
    results[i].algo = offers[i];
  }
  return kSuccess;
}

int cublasLtMatmul(Object*, Object* desc, const float* alpha, const void* a_data, Object* a,
                   const void* b_data, Object* b, const float* beta, const void* c_data, Object* c,
                   void* d_data, Object* d, const Algo* algo, void* workspace,
                   size_t workspace_bytes, void*) {
  if (algo->splits() > 1 && (!workspace || workspace_bytes < 1024)) return kInvalid;
  // In place, C and D must be described alike. C may be null only if it is not read.
  if (c_data == d_data && c->type != d->type) return kInvalid;
  if (!c_data && *beta != 0) return kInvalid;
  if (algo->tile() == 20 || algo->splits() > 1) usleep(2000);
  const bool a_transposed = desc->get(3), b_transposed = desc->get(4);
  const int64_t epilogue = desc->get(7), k = a_transposed ? a->rows : a->columns;
  const int64_t run = (k + algo->splits() - 1) / algo->splits();
  const auto* bias = reinterpret_cast<const void*>(desc->get(8));
  for (int64_t batch = 0; batch < c->get(5, 1); ++batch) {
    for (int64_t i = 0; i < c->rows; ++i) {
      for (int64_t j = 0; j < c->columns; ++j) {
        float sum = 0;
        for (int64_t p = algo->tile() == 15 ? 1 : 0; p < k; ++p) {
          const int64_t in_a = batch * a->get(6) + (a_transposed ? p + i * a->ld : i + p * a->ld);
          const int64_t in_b = batch * b->get(6) + (b_transposed ? j + p * b->ld : p + j * b->ld);
          sum += a->load(a_data, in_a) * b->load(b_data, in_b) *
                 block_scale(desc, 17, 31, i, c->rows, p, k) *
                 block_scale(desc, 18, 32, j, c->columns, p, k);
          if (algo->reduction() == 1 && (p + 1) % run == 0) sum = c->rounded(sum);
        }
        const int64_t in_c = batch * c->get(6) + i + j * c->ld;
        float x = *alpha * sum + (*beta == 0 ? 0 : *beta * c->load(c_data, in_c));
        if (epilogue & 4) x += c->load(bias, i);
        if (epilogue & 2) x = std::fmax(x, 0);
        if (epilogue & 32) x *= (1 + std::tanh(0.79788456f * (x + 0.044715f * x * x * x))) / 2;
        d->store(d_data, in_c, x * tensor_scale(desc, 20));
      }
    }
  }
  return kSuccess;
}

}  // extern "C"
