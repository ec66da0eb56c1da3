// A stand-in for libhipblaslt.so, below the real bindings. It multiplies on the host, by BLAS's
// column-major rules. hipblaslt_stand_in.py writes the header from the bindings' own declarations,
// so a function whose signature differs from theirs does not compile.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "hipblaslt_declarations.h"

#ifdef ON_HIP_RUNTIME
extern "C" int hipLaunchHostFunc(hipStream_t stream, void (*function)(void*), void* data);
extern "C" int hipMalloc(void** pointer, size_t size);
#endif

namespace {

// In the order of the heuristic.
enum Kind { kFirstChoice, kSplit, kGreedy, kWrong, kFastest, kKinds };
constexpr int kIndices[kKinds] = {70011, 300662, 88, 417, 56537};
constexpr size_t kWorkspaces[kKinds] = {0, 4096, size_t{1} << 30, 0, 0};
constexpr int kMicroseconds[kKinds] = {3000, 6000, 0, 0, 300};
constexpr uint8_t kPrivateByte = 0xA5;  // An algo holds more than its index.

const char* setting(const char* name, const char* usual) {
  const char* value = getenv(name);
  return value ? value : usual;
}

// In another build, each index names the next kernel. So the fastest's is the slow first choice.
const char* revision() { return setting("STAND_IN_REVISION", "5b515cf1bc"); }
int index_of(int kind) {
  const bool is_upgraded = getenv("STAND_IN_REVISION");
  return kIndices[(kind + (is_upgraded ? kKinds - 1 : 0)) % kKinds];
}

struct Handle {
  bool has_launched = false;
  hipStream_t stream = nullptr;
};

struct Attributes {
  std::map<int, int64_t> values;

  int64_t get(int attribute, int64_t usual = 0) const {
    const auto found = values.find(attribute);
    return found == values.end() ? usual : found->second;
  }

  hipblasStatus_t set(int attribute, const void* value, size_t size, size_t expected_size) {
    if (size != expected_size) return HIPBLAS_STATUS_INVALID_VALUE;
    values[attribute] = size == 4 ? *static_cast<const int32_t*>(value)  //
                                  : *static_cast<const int64_t*>(value);
    return HIPBLAS_STATUS_SUCCESS;
  }
};

struct Layout : Attributes {
  hipDataType type;
  int64_t rows, columns, ld;

  int64_t batch() const { return get(HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1); }
  int64_t at(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * get(HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) + row + column * ld;
  }
};

struct Operation : Attributes {
  hipblasComputeType_t compute;
  hipDataType scale_type;

  bool transposes(int attribute) const { return get(attribute, HIPBLAS_OP_N) == HIPBLAS_OP_T; }
  const void* pointer(int attribute) const { return reinterpret_cast<void*>(get(attribute)); }
};

template <class T>
T& as(void* opaque) {
  return *static_cast<T*>(opaque);
}

template <class Opaque, class T>
hipblasStatus_t create(Opaque** opaque, T object) {
  *opaque = reinterpret_cast<Opaque*>(new T(object));
  return HIPBLAS_STATUS_SUCCESS;
}

template <class T>
hipblasStatus_t destroy(void* opaque) {
  delete static_cast<T*>(opaque);
  return HIPBLAS_STATUS_SUCCESS;
}

// Of finite values, which are all that the operands hold.
float decode(unsigned bits, int exponent_bits, int fraction_bits, int bias) {
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int exponent = (bits >> fraction_bits) & ((1 << exponent_bits) - 1);
  const int significand = exponent ? fraction + (1 << fraction_bits) : fraction;
  const float size = std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

double load(const void* data, hipDataType type, int64_t place) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  const auto* halves = static_cast<const uint16_t*>(data);
  switch (type) {
    case HIP_R_32F:
      return static_cast<const float*>(data)[place];
    case HIP_R_32I:
      return static_cast<const int32_t*>(data)[place];
    case HIP_R_8I:
      return static_cast<const int8_t*>(data)[place];
    case HIP_R_16F:
      return decode(halves[place], 5, 10, 15);
    case HIP_R_16BF:
      return decode(halves[place], 8, 7, 127);
    case HIP_R_8F_E4M3:
      return decode(bytes[place], 4, 3, 7);
    case HIP_R_8F_E5M2:
      return decode(bytes[place], 5, 2, 15);
    case HIP_R_8F_E4M3_FNUZ:
      return decode(bytes[place], 4, 3, 8);
    case HIP_R_8F_E5M2_FNUZ:
      return decode(bytes[place], 5, 2, 16);
    default:
      abort();
  }
}

// To the nearest, and to even on a tie.
uint16_t encode_half(double value, int fraction_bits, int bias) {
  const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
  const int significand = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
  return (std::signbit(value) << 15) | (((exponent + bias - 1) << fraction_bits) + significand);
}

void store(void* data, hipDataType type, int64_t place, double value) {
  switch (type) {
    case HIP_R_32F:
      static_cast<float*>(data)[place] = value;
      break;
    case HIP_R_32I:
      static_cast<int32_t*>(data)[place] = value;
      break;
    case HIP_R_16F:
      static_cast<uint16_t*>(data)[place] = encode_half(value, 10, 15);
      break;
    case HIP_R_16BF:
      static_cast<uint16_t*>(data)[place] = encode_half(value, 7, 127);
      break;
    default:
      abort();
  }
}

double activated(int64_t epilogue, double x) {
  switch (epilogue & ~int64_t{HIPBLASLT_EPILOGUE_BIAS}) {
    case HIPBLASLT_EPILOGUE_RELU:
      return std::max(x, 0.0);
    case HIPBLASLT_EPILOGUE_GELU:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case HIPBLASLT_EPILOGUE_SWISH_EXT:
      return x / (1 + std::exp(-x));
    default:
      return x;
  }
}

// D[m, n] = activation(alpha * op(A)[m, k] op(B)[k, n] + beta * C + bias[m]).
struct Gemm {
  Operation operation;
  Layout a, b, c, d;
  int kind = 0;
  double alpha = 1, beta = 0;
  const void *a_data = nullptr, *b_data = nullptr, *c_data = nullptr;
  void *d_data = nullptr, *workspace = nullptr;

  bool transposes_a() const { return operation.transposes(HIPBLASLT_MATMUL_DESC_TRANSA); }
  bool transposes_b() const { return operation.transposes(HIPBLASLT_MATMUL_DESC_TRANSB); }
  int64_t k() const { return transposes_a() ? a.rows : a.columns; }

  bool is_valid() const {
    const bool is_integer = a.type == HIP_R_8I;
    return (transposes_a() ? a.columns : a.rows) == d.rows &&
           (transposes_b() ? b.rows : b.columns) == d.columns &&
           (transposes_b() ? b.columns : b.rows) == k() && a.ld >= a.rows && b.ld >= b.rows &&
           d.ld >= d.rows && a.batch() == d.batch() && b.batch() == d.batch() &&
           (operation.compute == HIPBLAS_COMPUTE_32I) == is_integer &&
           operation.scale_type == (is_integer ? HIP_R_32I : HIP_R_32F);
  }

  double scale(int pointer_attribute, int mode_attribute, int64_t place) const {
    const void* scales = operation.pointer(pointer_attribute);
    const bool is_vector =
        operation.get(mode_attribute) == HIPBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    return scales ? load(scales, HIP_R_32F, is_vector ? place : 0) : 1;
  }

  double element(int64_t matrix, int64_t i, int64_t j) const {
    const bool is_a_transposed = transposes_a(), is_b_transposed = transposes_b();
    const int64_t terms = kind == kWrong ? k() / 2 : k();
    double sum = 0;
    for (int64_t p = 0; p < terms; ++p) {
      sum += load(a_data, a.type, is_a_transposed ? a.at(matrix, p, i) : a.at(matrix, i, p)) *
             load(b_data, b.type, is_b_transposed ? b.at(matrix, j, p) : b.at(matrix, p, j));
    }
    sum *= alpha;
    sum *= scale(HIPBLASLT_MATMUL_DESC_A_SCALE_POINTER, HIPBLASLT_MATMUL_DESC_A_SCALE_MODE, i);
    sum *= scale(HIPBLASLT_MATMUL_DESC_B_SCALE_POINTER, HIPBLASLT_MATMUL_DESC_B_SCALE_MODE, j);
    if (beta != 0) sum += beta * load(c_data, c.type, c.at(matrix, i, j));
    const int64_t epilogue = operation.get(HIPBLASLT_MATMUL_DESC_EPILOGUE);
    if (epilogue & HIPBLASLT_EPILOGUE_BIAS) {
      const auto type = hipDataType(operation.get(HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE));
      sum += load(operation.pointer(HIPBLASLT_MATMUL_DESC_BIAS_POINTER), type, i);
    }
    return activated(epilogue, sum);
  }

  void run() const {
    if (kWorkspaces[kind]) memset(workspace, 1, kWorkspaces[kind]);
    for (int64_t matrix = 0; matrix < d.batch(); ++matrix) {
      for (int64_t j = 0; j < d.columns; ++j) {
        for (int64_t i = 0; i < d.rows; ++i) {
          store(d_data, d.type, d.at(matrix, i, j), element(matrix, i, j));
        }
      }
    }
    if (kMicroseconds[kind]) usleep(kMicroseconds[kind]);
  }
};

Gemm gemm_of(void* operation, void* a, void* b, void* c, void* d) {
  return {as<Operation>(operation), as<Layout>(a), as<Layout>(b), as<Layout>(c), as<Layout>(d)};
}

}  // namespace

hipblasStatus_t hipblasLtCreate(void** handle) {
#ifdef ON_HIP_RUNTIME
  // The real one allocates too, and ends the process if a capture forbids that.
  if (void* flags; hipMalloc(&flags, 256)) exit(1);
#endif
  return create(handle, Handle{});
}

hipblasStatus_t hipblasLtGetVersion(void* handle, int* version) {
  *version = 100201;
  return handle ? HIPBLAS_STATUS_SUCCESS : HIPBLAS_STATUS_NOT_INITIALIZED;
}

hipblasStatus_t hipblasLtGetGitRevision(void* handle, char* text) {
  strcpy(text, revision());
  return handle ? HIPBLAS_STATUS_SUCCESS : HIPBLAS_STATUS_NOT_INITIALIZED;
}

hipblasStatus_t hipblasLtMatrixLayoutCreate(hipblasLtMatrixLayout_t* layout, hipDataType type,
                                            uint64_t rows, uint64_t columns, int64_t ld) {
  return create(layout, Layout{{}, type, int64_t(rows), int64_t(columns), ld});
}

hipblasStatus_t hipblasLtMatrixLayoutDestroy(hipblasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}

hipblasStatus_t hipblasLtMatrixLayoutSetAttribute(hipblasLtMatrixLayout_t layout,
                                                  hipblasLtMatrixLayoutAttribute_t attribute,
                                                  const void* value, size_t size) {
  const bool is_count = attribute == HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
  return as<Layout>(layout).set(attribute, value, size, is_count ? 4 : 8);
}

hipblasStatus_t hipblasLtMatmulDescCreate(hipblasLtMatmulDesc_t* operation,
                                          hipblasComputeType_t compute, hipDataType scale_type) {
  return create(operation, Operation{{}, compute, scale_type});
}

hipblasStatus_t hipblasLtMatmulDescDestroy(hipblasLtMatmulDesc_t operation) {
  return destroy<Operation>(operation);
}

hipblasStatus_t hipblasLtMatmulDescSetAttribute(hipblasLtMatmulDesc_t operation,
                                                hipblasLtMatmulDescAttributes_t attribute,
                                                const void* value, size_t size) {
  const bool is_new = attribute == HIPBLASLT_MATMUL_DESC_A_SCALE_MODE;
  if (is_new && getenv("STAND_IN_HAS_NO_SCALE_MODES")) return HIPBLAS_STATUS_INVALID_VALUE;
  const bool is_pointer = attribute == HIPBLASLT_MATMUL_DESC_BIAS_POINTER ||
                          attribute == HIPBLASLT_MATMUL_DESC_A_SCALE_POINTER ||
                          attribute == HIPBLASLT_MATMUL_DESC_B_SCALE_POINTER;
  return as<Operation>(operation).set(attribute, value, size, is_pointer ? 8 : 4);
}

hipblasStatus_t hipblasLtMatmulPreferenceCreate(hipblasLtMatmulPreference_t* preference) {
  return create(preference, Attributes{});
}

hipblasStatus_t hipblasLtMatmulPreferenceDestroy(hipblasLtMatmulPreference_t preference) {
  return destroy<Attributes>(preference);
}

hipblasStatus_t hipblasLtMatmulPreferenceSetAttribute(
    hipblasLtMatmulPreference_t preference, hipblasLtMatmulPreferenceAttributes_t attribute,
    const void* value, size_t size) {
  return as<Attributes>(preference).set(attribute, value, size, 8);
}

hipblasStatus_t hipblasLtMatmulAlgoGetHeuristic(
    void*, hipblasLtMatmulDesc_t operation, hipblasLtMatrixLayout_t a, hipblasLtMatrixLayout_t b,
    hipblasLtMatrixLayout_t c, hipblasLtMatrixLayout_t d, hipblasLtMatmulPreference_t preference,
    int requested, hipblasLtMatmulHeuristicResult_t* results, int* returned) {
  const Gemm gemm = gemm_of(operation, a, b, c, d);
  if (requested < 1 || !gemm.is_valid()) return HIPBLAS_STATUS_INVALID_VALUE;
  const size_t limit = as<Attributes>(preference).get(HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  *returned = 0;
  for (int kind = 0; kind < kKinds && *returned < requested; ++kind) {
    if (kWorkspaces[kind] > limit || (kind == kSplit && gemm.k() < 32)) continue;
    hipblasLtMatmulHeuristicResult_t& result = results[(*returned)++] = {};
    const int index = index_of(kind);
    memcpy(result.algo.data, &index, sizeof index);
    result.algo.data[sizeof result.algo.data - 1] = kPrivateByte;
    result.algo.max_workspace_bytes = limit;
    result.workspaceSize = kWorkspaces[kind];
  }
  return HIPBLAS_STATUS_SUCCESS;
}

hipblasStatus_t hipblasLtMatmul(void* handle, hipblasLtMatmulDesc_t operation, const void* alpha,
                                const void* a_data, hipblasLtMatrixLayout_t a, const void* b_data,
                                hipblasLtMatrixLayout_t b, const void* beta, const void* c_data,
                                hipblasLtMatrixLayout_t c, void* d_data, hipblasLtMatrixLayout_t d,
                                const hipblasLtMatmulAlgo_t* algo, void* workspace,
                                size_t workspace_bytes, hipStream_t stream) {
  Gemm gemm = gemm_of(operation, a, b, c, d);
  int index;
  memcpy(&index, algo->data, sizeof index);
  while (gemm.kind < kKinds && index_of(gemm.kind) != index) ++gemm.kind;
  const bool is_whole = algo->data[sizeof algo->data - 1] == kPrivateByte;
  if (!gemm.is_valid() || gemm.kind == kKinds || !is_whole || !algo->max_workspace_bytes ||
      workspace_bytes < kWorkspaces[gemm.kind]) {
    return HIPBLAS_STATUS_INVALID_VALUE;
  }
  gemm.alpha = load(alpha, gemm.operation.scale_type, 0);
  gemm.beta = load(beta, gemm.operation.scale_type, 0);
  gemm.a_data = a_data;
  gemm.b_data = b_data;
  gemm.c_data = c_data;
  gemm.d_data = d_data;
  gemm.workspace = workspace;

  // The real one does not refuse a handle that two streams share, but its kernels may deadlock.
  Handle& state = as<Handle>(handle);
  if (state.has_launched && state.stream != stream) return HIPBLAS_STATUS_EXECUTION_FAILED;
  state = {true, stream};
#ifdef ON_HIP_RUNTIME
  const auto run = [](void* kept) { as<Gemm>(kept).run(); };  // A graph may run it again.
  if (hipLaunchHostFunc(stream, run, new Gemm(gemm))) return HIPBLAS_STATUS_EXECUTION_FAILED;
#else
  gemm.run();
#endif
  return HIPBLAS_STATUS_SUCCESS;
}
