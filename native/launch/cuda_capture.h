// Overlap with other libraries' kernels, in a CUDA graph that the caller is capturing.
//
// A dependent launch starts when its predecessor says that it may, and other libraries' kernels
// never say so. A graph's edge can fire once all their blocks have begun instead. The dependent
// still waits for their end before it reads or writes memory.
#pragma once
#include "cuda_library.h"

namespace cktune::launch {

// Call it after a dependent launch. It does nothing unless that launch was captured.
inline void start_early(const CudaLibrary& driver, void* stream) {
  int status = cuda::kNotCapturing;
  void* graph = nullptr;
  void* const* last = nullptr;
  const cuda::Edge* last_edges = nullptr;
  std::size_t count = 0;
  driver.check(
      driver.cuStreamGetCaptureInfo(stream, &status, nullptr, &graph, &last, &last_edges, &count),
      "cuStreamGetCaptureInfo");
  if (status != cuda::kCapturing || count != 1) return;

  void* const node = last[0];
  void* earlier[2] = {};
  cuda::Edge edges[2] = {};
  count = 2;
  driver.check(driver.cuGraphNodeGetDependencies(node, earlier, edges, &count),
               "cuGraphNodeGetDependencies");
  cuda::Edge& edge = edges[0];
  if (count != 1 || edge.type != cuda::kProgrammaticEdge) return;
  if (edge.from_port != cuda::kProgrammaticPort) return;

  driver.check(driver.cuGraphRemoveDependencies(graph, earlier, &node, &edge, 1),
               "cuGraphRemoveDependencies");
  edge.from_port = cuda::kLaunchOrderPort;
  driver.check(driver.cuGraphAddDependencies(graph, earlier, &node, &edge, 1),
               "cuGraphAddDependencies");
}

}  // namespace cktune::launch
