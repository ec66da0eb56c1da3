// The graphs that a device keeps. Launches of one graph never overlap, so each stream has its own.
#pragma once
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda_graph.h"
#include "launch/cuda_device.h"

namespace cktune::bundle {

class CudaGraphs {
 public:
  explicit CudaGraphs(const CudaLibrary& driver) : driver_(driver) {}

  // Null if these must be launched one by one, as they must to become part of the caller's graph.
  // Shared, so that it outlives its place here while a call is using it.
  std::shared_ptr<CudaGraph> find(const std::vector<ReadyLaunch>& launches, Addresses addresses,
                                  void* stream) {
    int status = 0;
    Key key{0, reinterpret_cast<std::uintptr_t>(launches.back().function)};
    if (driver_.cuStreamIsCapturing(stream, &status) || status != cuda::kNotCapturing ||
        driver_.cuStreamGetId(stream, &key.first)) {
      return nullptr;
    }
    const std::lock_guard finding(lock_);
    for (auto [at, end] = kept_.equal_range(key); at != end; ++at) {
      if (Kept& kept = at->second; kept.graph->serves(launches)) {
        kept.last_use = ++uses_;
        return kept.graph;
      }
    }
    if (misses_to_pass_ == 0) return add(key, launches, addresses);
    --misses_to_pass_;
    return nullptr;
  }

 private:
  static constexpr std::size_t kMostGraphs = 512;  // Each takes about 120 KB of device memory.
  // Building a graph costs the host about ten launches. So while there is no room, here or on the
  // device, only a few of the calls that lack a graph try to build one.
  static constexpr int kMissesBetweenTries = 100;

  // A stream's id, which unlike its handle is never used again, and the last kernel.
  using Key = std::pair<unsigned long long, std::uintptr_t>;

  struct Kept {
    std::shared_ptr<CudaGraph> graph;
    std::uint64_t last_use;
  };

  std::shared_ptr<CudaGraph> add(const Key& key, const std::vector<ReadyLaunch>& launches,
                                 Addresses addresses) {
    if (kept_.size() == kMostGraphs) {
      kept_.erase(std::min_element(kept_.begin(), kept_.end(), [](const auto& a, const auto& b) {
        return a.second.last_use < b.second.last_use;
      }));
    }
    std::shared_ptr<CudaGraph> graph;
    try {
      graph = std::make_shared<CudaGraph>(driver_, launches, addresses);
      kept_.emplace(key, Kept{graph, ++uses_});
    } catch (const launch::CudaError& error) {
      if (error.status != cuda::kOutOfMemory && error.status != cuda::kNotSupported) throw;
    }
    if (!graph || kept_.size() == kMostGraphs) misses_to_pass_ = kMissesBetweenTries;
    return graph;
  }

  const CudaLibrary& driver_;
  std::multimap<Key, Kept> kept_;
  std::uint64_t uses_ = 0;
  int misses_to_pass_ = 0;
  std::mutex lock_;
};

// Launches a plan of several kernels as one graph, where it can.
class CudaGraphDevice : public launch::CudaDevice {
 public:
  explicit CudaGraphDevice(int index) : CudaDevice(index) {
    driver_.check(driver_.cuCtxGetId(context_, &context_id_), "cuCtxGetId");
  }

  // After cudaDeviceReset, or the driver's own exit, the graphs' handles point to nothing.
  ~CudaGraphDevice() override {
    if (unsigned long long id = 0; driver_.cuCtxGetId(context_, &id) || id != context_id_) {
      static_cast<void>(graphs_.release());
    }
  }

  void run(const std::vector<ReadyLaunch>& launches, Addresses addresses,
           void* stream) const override {
    if (launches.size() > 1) {
      const InContext in_context(*this);
      if (const auto graph = graphs_->find(launches, addresses, stream)) {
        return graph->run(launches, addresses, stream);
      }
    }
    CudaDevice::run(launches, addresses, stream);
  }

 private:
  std::unique_ptr<CudaGraphs> graphs_ = std::make_unique<CudaGraphs>(driver_);
  unsigned long long context_id_ = 0;
};

}  // namespace cktune::bundle
