// One CK Tile GEMM instance. The device pass gives its kernels, and the host pass its planner,
// which runs CK's own host code. PipelineProblem, Epilogue and host_arguments come ahead of this
// file, in the dialect of the headers.

namespace cktune {

using Gemm = ck_tile::GemmKernel<Partitioner, Pipeline<PipelineProblem>, Epilogue>;
using KernelArguments = decltype(Gemm::MakeKernelArgs(host_arguments(std::declval<Request>())));

}  // namespace cktune

#ifdef __HIP_DEVICE_COMPILE__

// The same as ck_tile::kentry, under a name that is not mangled.
extern "C" __global__ __launch_bounds__(cktune::kThreads,
                                        1) void gemm(cktune::KernelArguments arguments) {
  cktune::Gemm{}(arguments);
}

// Split-K needs C to start at zero. The gaps between C's rows are not ours to write.
extern "C" __global__ void clear(cktune::CType* c, std::uint32_t m, std::uint32_t n,
                                 std::uint32_t ldc) {
  const std::uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < m * n) c[index / n * ldc + index % n] = cktune::CType{};
}

#else

namespace cktune {

// What the planner answers. planner.py has the same layout.
struct Answer {
  alignas(8) unsigned char arguments[512];
  std::uint32_t argument_bytes, grid[3];
};

static_assert(sizeof(KernelArguments) <= sizeof(Answer::arguments));

enum Verdict { kAccepted, kRefused, kOtherLoop };

}  // namespace cktune

extern "C" __attribute__((visibility("default"))) int cktune_plan(const cktune::Request* request,
                                                                  cktune::Answer* answer) {
  using namespace cktune;
  const auto* arguments =
      new (answer->arguments) KernelArguments(Gemm::MakeKernelArgs(host_arguments(*request)));
  if (!Gemm::IsSupportedArgument(*arguments)) return kRefused;
  if constexpr (kLoopSteps > 0) {
    const int steps = Partitioner::GetLoopNum(request->k / kSplitK);
    if (Loop::BlockHasHotloop(steps) != Loop::BlockHasHotloop(kLoopSteps)) return kOtherLoop;
    if (Loop::GetBlockLoopTailNum(steps) != Loop::GetBlockLoopTailNum(kLoopSteps))
      return kOtherLoop;
  }
  const dim3 grid = Gemm::GridSize(request->m, request->n, kSplitK);
  answer->argument_bytes = sizeof(KernelArguments);
  answer->grid[0] = grid.x;
  answer->grid[1] = grid.y;
  answer->grid[2] = grid.z;
  return kAccepted;
}

#endif
