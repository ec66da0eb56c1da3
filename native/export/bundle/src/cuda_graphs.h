// A plan's launches as one CUDA graph. The driver takes as long to launch a kernel as to rewrite
// every node of a short graph and launch that.
#pragma once
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "cuda_library.h"

namespace cktune::bundle {

// A chain of kernels. It serves every plan with those kernels, whatever its grids and arguments.
class CudaGraph {
 public:
  CudaGraph(const CudaLibrary& driver, const std::vector<ReadyLaunch>& launches,
            const Addresses& addresses)
      : driver_(driver) {
    for (const ReadyLaunch& launch : launches) {
      nodes_.push_back({launch.function, launch.cluster, launch.dependent});
    }
    const BesideCaptures beside_captures(driver_);
    try {
      build(launches, addresses);
    } catch (const Error&) {
      // The device may have no memory to spare. Launching one by one reports any other fault.
      executable_ = nullptr;
    }
  }
  CudaGraph(const CudaGraph&) = delete;

  // The driver keeps a graph that is still running until it ends.
  ~CudaGraph() {
    const BesideCaptures beside_captures(driver_);
    if (executable_) driver_.cuGraphExecDestroy(executable_);
    if (graph_) driver_.cuGraphDestroy(graph_);
  }

  bool was_built() const { return executable_; }

  bool serves(const std::vector<ReadyLaunch>& launches) const {
    return std::equal(nodes_.begin(), nodes_.end(), launches.begin(), launches.end(),
                      [](const Node& node, const ReadyLaunch& launch) {
                        return node.function == launch.function && node.cluster == launch.cluster &&
                               node.dependent == launch.dependent;
                      });
  }

  // Rewriting a node does not affect the launches that are already enqueued.
  void run(const std::vector<ReadyLaunch>& launches, const Addresses& addresses, void* stream) {
    const std::lock_guard running(lock_);
    for (std::size_t i = 0; i < nodes_.size(); ++i) rewrite(nodes_[i], launches[i], addresses);
    driver_.check(driver_.cuGraphLaunch(executable_, stream), "cuGraphLaunch");
  }

 private:
  struct Node {
    void* function;
    unsigned cluster;
    bool dependent;
    void* handle = nullptr;
    // As last written.
    std::array<unsigned, 3> blocks = {}, threads = {};
    unsigned shared_bytes = 0;
    std::vector<char> bytes = {};
  };

  // Otherwise making or destroying a graph may spoil the capture of some other stream.
  class BesideCaptures {
   public:
    explicit BesideCaptures(const CudaLibrary& driver) : driver_(driver) { exchange(); }
    BesideCaptures(const BesideCaptures&) = delete;
    ~BesideCaptures() { exchange(); }

   private:
    void exchange() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

    const CudaLibrary& driver_;
    int mode_ = cuda::kRelaxedCapture;
  };

  static cuda::KernelNode kernel_of(const ReadyLaunch& launch, Arguments& arguments) {
    cuda::KernelNode kernel{};
    kernel.function = launch.function;
    std::copy_n(launch.blocks.begin(), 3, kernel.grid);
    std::copy_n(launch.threads.begin(), 3, kernel.block);
    kernel.shared_bytes = launch.shared_bytes;
    kernel.arguments = arguments.table;
    return kernel;
  }

  void build(const std::vector<ReadyLaunch>& launches, const Addresses& addresses) {
    driver_.check(driver_.cuGraphCreate(&graph_, 0), "cuGraphCreate");
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      Node& node = nodes_[i];
      CudaArguments arguments(driver_, launches[i], addresses);
      const cuda::KernelNode kernel = kernel_of(launches[i], arguments);
      driver_.check(driver_.cuGraphAddKernelNode(&node.handle, graph_, nullptr, 0, &kernel),
                    "cuGraphAddKernelNode");
      if (const cuda::LaunchAttribute cluster{cuda::kClusterDimension, {node.cluster, 1, 1}};
          node.cluster > 1) {
        driver_.check(
            driver_.cuGraphKernelNodeSetAttribute(node.handle, cluster.id, &cluster.value),
            "cuGraphKernelNodeSetAttribute");
      }
      if (i == 0) continue;
      cuda::Edge edge{};
      if (node.dependent) edge = {cuda::kProgrammaticPort, 0, cuda::kProgrammaticEdge, {}};
      driver_.check(
          driver_.cuGraphAddDependencies(graph_, &nodes_[i - 1].handle, &node.handle, &edge, 1),
          "cuGraphAddDependencies");
    }
    driver_.check(driver_.cuGraphInstantiateWithFlags(&executable_, graph_, 0),
                  "cuGraphInstantiateWithFlags");
  }

  void rewrite(Node& node, const ReadyLaunch& launch, const Addresses& addresses) const {
    CudaArguments arguments(driver_, launch, addresses);
    const char *first = arguments.bytes, *end = first + launch.bytes.size();
    if (node.blocks == launch.blocks && node.threads == launch.threads &&
        node.shared_bytes == launch.shared_bytes &&
        std::equal(node.bytes.begin(), node.bytes.end(), first, end)) {
      return;
    }
    const cuda::KernelNode kernel = kernel_of(launch, arguments);
    node.blocks = {};  // If this fails, the node is written again next time.
    driver_.check(driver_.cuGraphExecKernelNodeSetParams(executable_, node.handle, &kernel),
                  "cuGraphExecKernelNodeSetParams");
    node.bytes.assign(first, end);
    node.blocks = launch.blocks;
    node.threads = launch.threads;
    node.shared_bytes = launch.shared_bytes;
  }

  const CudaLibrary& driver_;
  void *graph_ = nullptr, *executable_ = nullptr;
  std::vector<Node> nodes_;
  std::mutex lock_;
};

// A graph never runs beside itself, so each stream has its own.
class CudaGraphs {
 public:
  explicit CudaGraphs(const CudaLibrary& driver) : driver_(driver) {}

  // Null if these must be launched one by one, as they must to become part of the caller's graph.
  CudaGraph* find(const std::vector<ReadyLaunch>& launches, const Addresses& addresses,
                  void* stream) {
    int status = 0;
    Key key{0, reinterpret_cast<std::uintptr_t>(launches.back().function)};
    if (driver_.cuStreamIsCapturing(stream, &status) || status != cuda::kNotCapturing ||
        driver_.cuStreamGetId(stream, &key.first)) {
      return nullptr;
    }
    std::shared_lock reading(lock_);
    CudaGraph* graph = known(key, launches);
    const bool is_full = graphs_.size() == kMostGraphs;
    reading.unlock();
    if (!graph && !is_full) graph = add(key, launches, addresses);
    return graph && graph->was_built() ? graph : nullptr;
  }

 private:
  // Each takes about 120 KB of device memory. None is replaced, since building one costs the host
  // as much as some ten launches, and a program that keeps making streams would pay on every call.
  static constexpr std::size_t kMostGraphs = 256;

  // A stream's id, which unlike its handle is never used again, and the last kernel.
  using Key = std::pair<unsigned long long, std::uintptr_t>;

  CudaGraph* known(const Key& key, const std::vector<ReadyLaunch>& launches) const {
    for (auto [at, end] = graphs_.equal_range(key); at != end; ++at) {
      if (at->second->serves(launches)) return at->second.get();
    }
    return nullptr;
  }

  CudaGraph* add(const Key& key, const std::vector<ReadyLaunch>& launches,
                 const Addresses& addresses) {
    auto made = std::make_unique<CudaGraph>(driver_, launches, addresses);
    const std::lock_guard writing(lock_);
    if (CudaGraph* by_another_thread = known(key, launches)) return by_another_thread;
    if (graphs_.size() == kMostGraphs) return nullptr;
    return graphs_.emplace(key, std::move(made))->second.get();
  }

  const CudaLibrary& driver_;
  std::multimap<Key, std::unique_ptr<CudaGraph>> graphs_;
  std::shared_mutex lock_;
};

}  // namespace cktune::bundle
