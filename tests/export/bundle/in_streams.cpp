// Products of several launches on a real NVIDIA GPU, where the order of work can go wrong. Every
// operand is misaligned, so every product packs first. Prints how many were wrong in each setting.
#include <cktune/dispatcher.h>

#include <cstdio>
#include <deque>
#include <thread>

#include "examples/bundle/operands.h"

namespace {

using cktune::Alignment, cktune::Dispatcher, cktune::Problem;

template <class... Arguments>
void driver(const char* name, Arguments... arguments) {
  void* found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (const int status = reinterpret_cast<int (*)(Arguments...)>(found)(arguments...)) {
    throw std::runtime_error(std::string(name) + " failed with " + std::to_string(status));
  }
}

// With a beta, a product that ran twice is as wrong as one that never ran.
struct Product {
  Product(const Dispatcher& dispatcher, const Runtime& runtime, Problem tuned, Size m)
      : problem((tuned.m = m, tuned.lda = 0, tuned.beta = 1, tuned)),
        operands(runtime, problem, 1),
        workspace(runtime, dispatcher.workspace_size(problem, Alignment::kElement)) {}

  void run(const Dispatcher& dispatcher, void* stream) const {
    dispatcher.run(operands.a(), operands.b(), operands.c(), problem,
                   {workspace.data(), workspace.size()}, stream, operands.scales());
  }

  const Problem problem;
  const Operands operands;
  const Buffer workspace;
};

using Products = std::deque<Product>;

template <class Enqueue>
void check(const char* setting, const char* bundle, Enqueue enqueue) {
  auto dispatcher = std::make_unique<Dispatcher>(bundle);
  const Runtime runtime(dispatcher->arch());
  Products products;
  for (const Problem& tuned : dispatcher->problems()) {
    for (const Size m : {256, 9, 200, 9, 1, 64})
      products.emplace_back(*dispatcher, runtime, tuned, m);
  }
  enqueue(*dispatcher, products, runtime.stream());
  dispatcher.reset();  // While its work is still queued.
  driver("cuCtxSynchronize");
  const auto is_wrong = [](const Product& each) { return !each.operands.hold_the_product(); };
  std::printf("%s: %td wrong\n", setting,
              std::count_if(products.begin(), products.end(), is_wrong));
}

// Nothing starts until all is enqueued, so each launch must have kept its own arguments.
void behind_a_wait(const Dispatcher& dispatcher, const Products& products, void* stream) {
  const auto pause = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(200)); };
  driver("cuLaunchHostFunc", stream, +pause, nullptr);
  for (const Product& product : products) product.run(dispatcher, stream);
}

// Two share a stream, one has the legacy stream, and two have their threads' own.
void from_threads(const Dispatcher& dispatcher, const Products& products, void* stream) {
  void* const per_thread = reinterpret_cast<void*>(2);
  const std::vector<void*> streams{stream, stream, nullptr, per_thread, per_thread};
  std::vector<std::thread> threads;
  for (std::size_t first = 0; first < streams.size(); ++first) {
    threads.emplace_back([&, first] {
      for (std::size_t i = first; i < products.size(); i += streams.size()) {
        products[i].run(dispatcher, streams[first]);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

// Half are captured, in the strictest mode, while the rest have their first run on another stream.
void in_and_beside_a_capture(const Dispatcher& dispatcher, const Products& products, void* stream) {
  const Runtime other(dispatcher.arch());
  void *graph = nullptr, *executable = nullptr;
  driver("cuStreamBeginCapture_v2", stream, 0);
  for (std::size_t i = 0; i < products.size(); ++i) {
    products[i].run(dispatcher, i % 2 ? stream : other.stream());
  }
  driver("cuStreamEndCapture", stream, &graph);
  driver("cuGraphInstantiateWithFlags", &executable, graph, 0ull);
  driver("cuGraphLaunch", executable, stream);
}

// The process gives up its context first, as one that ends with cudaDeviceReset does.
void outlive_the_context(const char* bundle) {
  const Dispatcher dispatcher(bundle);
  {
    const Runtime runtime(dispatcher.arch());
    Product(dispatcher, runtime, dispatcher.problems()[0], 9).run(dispatcher, runtime.stream());
  }
  unsigned flags = 0;
  for (int active = 1; active; driver("cuDevicePrimaryCtxGetState", 0, &flags, &active)) {
    driver("cuDevicePrimaryCtxRelease_v2", 0);
  }
}

}  // namespace

int main(int, char** words) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  check("behind a wait", words[1], behind_a_wait);
  check("from threads", words[1], from_threads);
  check("in and beside a capture", words[1], in_and_beside_a_capture);
  outlive_the_context(words[1]);
} catch (const std::exception& error) {
  std::printf("%s\n", error.what());
  return 1;
}
