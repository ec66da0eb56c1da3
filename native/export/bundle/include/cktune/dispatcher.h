// Runs the tuned GEMM kernels of a bundle, the folder that `cktune export --format bundle` writes.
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
#include <vector>

namespace cktune {

// The format of the bundles that this library reads.
inline constexpr int kBundleVersion = 2;

enum class DataType { kFp16, kBf16, kFp32, kFp8, kBf8, kInt8, kInt32, kTf32 };

// The storage of A, B and C: r is row-major and c column-major. kRcr is x @ W.T.
enum class Layout { kRcr, kRrr, kCrr, kCcr };

// The fp32 factors of 8-bit operands: one each, or one for each row of A and column of B.
enum class Scale { kNone, kTensor, kRow };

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
  std::optional<DataType> out_dtype = {};  // By default A's; fp16 for fp8, and int32 for int8.
  std::int64_t lda = 0, ldb = 0, ldc = 0;  // In elements. Zero is tight storage.
  Scale scale = Scale::kNone;
  Broadcast broadcast = Broadcast::kNone;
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

  // The problems that were tuned. Each is also served with another M, alpha and beta.
  std::vector<Problem> problems() const;

  Selection select_kernel(const Problem& problem, Alignment alignment = Alignment::kFull) const;

  // In bytes. That for Alignment::kElement is enough for any operands.
  std::size_t workspace_size(const Problem& problem, Alignment alignment = Alignment::kFull) const;

  // Enqueues the product on a cudaStream_t or hipStream_t, and does not wait for it. On the CPU it
  // returns when the product is done. A C that overlaps A or B is refused.
  void run(const void* a, const void* b, void* c, const Problem& problem, Workspace workspace = {},
           void* stream = nullptr, Scales scales = {}) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace cktune
