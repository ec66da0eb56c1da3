// Uses each name of bundle.md.
#include <cktune/dispatcher.h>

#include <iostream>

void serve(const void* x, const void* w, void* y, void* workspace, void* stream,
           const float* x_scale, const float* w_scale) {
  try {
    cktune::Dispatcher dispatcher("bundle", /*device=*/0);
    cktune::Dispatcher as_graph("bundle", 0, cktune::Launching::kAsGraph);
    cktune::Dispatcher one_by_one("bundle", 0, cktune::Launching::kOneByOne);
    std::cout << dispatcher.arch() << " has " << dispatcher.problems().size() << " problems\n";

    cktune::Problem problem{16, 4096, 4096, cktune::DataType::kBf16};
    if (auto selection = dispatcher.select_kernel(problem)) {
      std::cout << selection.kernel << "\n";
      std::size_t bytes = dispatcher.workspace_size(problem);
      dispatcher.run(x, w, y, problem, {workspace, bytes}, stream);
    } else {
      std::cout << selection.reason << "\n";
    }

    problem.m = problem.n = problem.k = problem.lda = problem.ldb = problem.ldc = 256;
    problem.batch = 2;
    problem.alpha = 2;
    problem.beta = 1;
    problem.layout = cktune::Layout::kRcr;
    problem.broadcast = cktune::Broadcast::kB;
    problem.dtype = cktune::DataType::kFp8;
    problem.b_dtype = cktune::DataType::kBf8;
    problem.out_dtype = cktune::DataType::kFp16;
    problem.scale = cktune::Scale::kTensor;
    if (dispatcher.select_kernel(problem, cktune::Alignment::kElement)) {
      std::size_t bytes = dispatcher.workspace_size(problem, cktune::Alignment::kElement);
      dispatcher.run(x, w, y, problem, {workspace, bytes}, stream, {x_scale, w_scale});
    }
  } catch (const cktune::NoKernelError& error) {
    std::cerr << "No kernel: " << error.what() << "\n";
  } catch (const cktune::Error& error) {
    std::cerr << error.what() << "\n";
  }
}
