// A plan's launches as one CUDA graph. The driver takes as long to launch a kernel as to rewrite
// every node of a short graph and launch that.
#pragma once
#include <mutex>
#include <vector>

#include "launch/cuda_library.h"

namespace cktune::bundle {

namespace cuda = launch::cuda;
using launch::Addresses;
using launch::CudaArguments;
using launch::CudaLibrary;
using launch::ReadyLaunch;

// A chain of kernels. It serves every plan with those kernels, whatever its grids and arguments.
class CudaGraph {
 public:
  CudaGraph(const CudaLibrary& driver, const std::vector<ReadyLaunch>& launches,
            Addresses addresses)
      : CudaGraph(driver) {  // It delegates, so the destructor runs if the rest throws.
    const BesideCaptures beside_captures(driver_);
    driver_.check(driver_.cuGraphCreate(&graph_, 0), "cuGraphCreate");
    for (const ReadyLaunch& launch : launches) append(launch, addresses);
    driver_.check(driver_.cuGraphInstantiateWithFlags(&executable_, graph_, 0),
                  "cuGraphInstantiateWithFlags");
  }
  CudaGraph(const CudaGraph&) = delete;

  // The driver keeps a graph that is still running until it ends.
  ~CudaGraph() {
    const BesideCaptures beside_captures(driver_);
    if (executable_) driver_.cuGraphExecDestroy(executable_);
    if (graph_) driver_.cuGraphDestroy(graph_);
  }

  bool serves(const std::vector<ReadyLaunch>& launches) const {
    return std::equal(nodes_.begin(), nodes_.end(), launches.begin(), launches.end(),
                      [](const Node& node, const ReadyLaunch& launch) {
                        return node.function == launch.function && node.cluster == launch.cluster &&
                               node.dependent == launch.dependent;
                      });
  }

  // Rewriting a node does not affect the launches that are already enqueued.
  void run(const std::vector<ReadyLaunch>& launches, Addresses addresses, void* stream) {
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

  // Otherwise making or destroying a graph can spoil the capture of some other stream.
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

  explicit CudaGraph(const CudaLibrary& driver) : driver_(driver) {}

  static cuda::KernelNode kernel_of(const ReadyLaunch& launch, CudaArguments& arguments) {
    cuda::KernelNode kernel{};
    kernel.function = launch.function;
    std::copy_n(launch.blocks.begin(), 3, kernel.grid);
    std::copy_n(launch.threads.begin(), 3, kernel.block);
    kernel.shared_bytes = launch.shared_bytes;
    kernel.arguments = arguments.table;
    return kernel;
  }

  void append(const ReadyLaunch& launch, Addresses addresses) {
    Node node{launch.function, launch.cluster, launch.dependent};
    CudaArguments arguments(driver_, launch, addresses);
    const cuda::KernelNode kernel = kernel_of(launch, arguments);
    driver_.check(driver_.cuGraphAddKernelNode(&node.handle, graph_, nullptr, 0, &kernel),
                  "cuGraphAddKernelNode");
    if (node.cluster > 1) {
      const cuda::LaunchAttribute cluster{cuda::kClusterDimension, {node.cluster, 1, 1}};
      driver_.check(driver_.cuGraphKernelNodeSetAttribute(node.handle, cluster.id, &cluster.value),
                    "cuGraphKernelNodeSetAttribute");
    }
    if (!nodes_.empty()) {
      cuda::Edge edge{};
      if (node.dependent) edge = {cuda::kProgrammaticPort, 0, cuda::kProgrammaticEdge, {}};
      driver_.check(
          driver_.cuGraphAddDependencies(graph_, &nodes_.back().handle, &node.handle, &edge, 1),
          "cuGraphAddDependencies");
    }
    nodes_.push_back(node);
  }

  void rewrite(Node& node, const ReadyLaunch& launch, Addresses addresses) const {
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

}  // namespace cktune::bundle
