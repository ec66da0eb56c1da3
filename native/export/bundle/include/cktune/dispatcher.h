// Runs the tuned kernels of a bundle, the folder that `cktune export --format bundle` writes.
//
//   cktune::Dispatcher dispatcher("path/to/bundle");
//   cktune::Problem problem{m, n, k, cktune::DataType::kBf16};
//   std::size_t bytes = dispatcher.workspace_size(problem);
//   dispatcher.run(a, b, c, problem, {workspace, bytes}, stream);
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace cktune {

// The format of the bundles that this library reads.
inline constexpr int kBundleVersion = 3;

// The 4-bit types are only for weights.
enum class DataType { kFp16, kBf16, kFp32, kFp8, kBf8, kInt8, kInt32, kTf32, kInt4, kMxfp4 };

// The storage of A, B and C: r is row-major and c column-major. kRcr is x @ W.T.
enum class Layout { kRcr, kRrr, kCrr, kCcr };

// The fp32 factors of 8-bit operands: one each; one for each row of A and column of B; or one for
// each 1x128 of A and 128x128 of B.
enum class Scale { kNone, kTensor, kRow, kBlock };

// The contiguous axis of A's block scales, and then of B's.
enum class ScaleOrder { kMk, kKk, kMn, kKn };

// A group_size of 0 is the type's usual one: 128 for int4, and 32 for MXFP4.
inline constexpr std::int64_t kWholeRow = -1;

// The operand that is a single matrix, used for the whole batch.
enum class Broadcast { kNone, kA, kB };

// C[m, n] = alpha * A[m, k] B[k, n] + beta * C, for each of `batch` sets of operands.
struct Problem {
  std::int64_t m = 0, n = 0, k = 0;
  DataType dtype = DataType::kFp16;  // A's.
  Layout layout = Layout::kRcr;
  std::int64_t batch = 1;
  double alpha = 1, beta = 0;
  std::optional<DataType> b_dtype = {};    // By default A's.
  std::optional<DataType> out_dtype = {};  // By default A's; fp16 for fp8 and scaled int8, else
                                           // int32 for int8.
  std::int64_t lda = 0, ldb = 0, ldc = 0;  // In elements. Zero is tight storage.
  Scale scale = Scale::kNone;
  Broadcast broadcast = Broadcast::kNone;
  ScaleOrder scale_order = ScaleOrder::kMk;
  std::int64_t group_size = 0;
  bool zero_point = false;
};

// One product for each group of rows. In layout kCrr it is the weight gradient, whose groups
// divide K. Weights of type fp8 have block scales.
struct GroupedProblem {
  std::int64_t m = 0, n = 0, k = 0, groups = 0;
  DataType dtype = DataType::kBf16;
  Layout layout = Layout::kRcr;
  std::optional<DataType> b_dtype = {};  // By default A's.
  std::int64_t group_size = 0;
  bool zero_point = false;
  double skew = 0;
};

enum class Gate { kSwiglu, kGeglu, kGegluTanh, kClamped };

// An expert layer, from tokens and their top-k ids and weights to the summed output.
struct MoeProblem {
  std::int64_t tokens = 0, experts = 0, top_k = 0, hidden = 0, intermediate = 0;
  DataType dtype = DataType::kBf16;
  Layout layout = Layout::kRcr;
  Gate gate = Gate::kSwiglu;
  bool interleaved = false, bias = false;
  std::int64_t expert_parallel = 1;
  std::optional<DataType> b_dtype = {};  // By default the tokens'.
  std::int64_t group_size = 0;
  bool zero_point = false;
  double skew = 0;
};

// What `call` takes. Its Problem is a quantised one: it has 4-bit weights, block scales, scaled
// int8 operands or a scaled 8-bit C.
using CallProblem = std::variant<Problem, GroupedProblem, MoeProblem>;

// Device memory, under the name that the operand has in Python.
struct Operand {
  std::string_view name;
  const void* data = nullptr;
};
using Operands = std::vector<Operand>;

struct OperandInfo {
  std::string name;
  std::size_t bytes = 0;
  bool is_repacked = false;  // It is a constant in a kernel's own layout, which `repack` makes.
};

// Whether A, B and C are all aligned as an allocator leaves them, or perhaps only to an element.
enum class Alignment { kFull, kElement };

// How a product of several kernels is enqueued on an NVIDIA GPU. A graph costs the host one launch.
// One by one costs it several, but lets the GPU overlap them with the kernels before and after.
enum class Launching { kAsGraph, kOneByOne };

// Device memory, aligned to 256 bytes, that nothing else uses while the product runs.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

// In device memory.
struct Scales {
  const float *a = nullptr, *b = nullptr;
};

struct Selection {
  std::string kernel;  // Its id. Empty if none fits.
  std::string reason;  // Why none fits.

  explicit operator bool() const { return !kernel.empty(); }
};

// A bad argument, a damaged bundle, or a device that is missing or has failed.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// No kernel of the bundle runs the problem. Nothing was launched.
struct NoKernelError : Error {
  using Error::Error;
};

// Safe to share between threads. The first call with a problem chooses and readies its kernel,
// and later ones look it up. A kernel that runs as a graph builds it in its first run on a stream.
class Dispatcher {
 public:
  // Loads the bundle's kernels on the GPU of that index, where they stay until the process ends.
  explicit Dispatcher(const std::string& folder, int device = 0,
                      Launching launching = Launching::kAsGraph);
  Dispatcher(Dispatcher&&) noexcept;
  Dispatcher& operator=(Dispatcher&&) noexcept;
  ~Dispatcher();

  // Such as sm90, gfx942 or avx2.
  const std::string& arch() const;

  // The tuned problems that `run` takes. Each is also served with another M, alpha and beta.
  std::vector<Problem> problems() const;

  Selection select_kernel(const Problem& problem, Alignment alignment = Alignment::kFull) const;

  // In bytes. That for Alignment::kElement is enough for any operands.
  std::size_t workspace_size(const Problem& problem, Alignment alignment = Alignment::kFull) const;

  // Enqueues the product on a cudaStream_t or hipStream_t, and does not wait for it. On the CPU it
  // returns when the product is done. A C that overlaps A or B is refused.
  void run(const void* a, const void* b, void* c, const Problem& problem, Workspace workspace = {},
           void* stream = nullptr, Scales scales = {}) const;

  // The tuned problems that `call` takes. Each is also served with other rows or tokens.
  std::vector<CallProblem> call_problems() const;

  Selection select_kernel(const CallProblem& problem, Alignment alignment = Alignment::kFull) const;
  std::size_t workspace_size(const CallProblem& problem,
                             Alignment alignment = Alignment::kFull) const;

  // Those that `call` needs. The names are the same for any number of rows or tokens. A constant
  // that kernels read only as a repacked copy is not listed, and may be freed once that is made.
  std::vector<OperandInfo> operands(const CallProblem& problem) const;

  // Enqueues the making of a repacked operand from the problem's constants, and does not wait.
  // `copy` has the bytes that `operands` gives, and is aligned to 256.
  void repack(const CallProblem& problem, const Operands& constants, std::string_view name,
              void* copy, void* stream = nullptr) const;

  // As `run`, with the operands by name. A result that overlaps another operand is refused.
  void call(const CallProblem& problem, const Operands& operands, Workspace workspace = {},
            void* stream = nullptr) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace cktune
