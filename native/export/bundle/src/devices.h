// Opening the device that a bundle is for.
#pragma once
#include <sched.h>

#include <fstream>
#include <memory>
#include <string>

#include "contents.h"
#include "cuda_graphs.h"
#include "launch/cpu_device.h"
#include "launch/hip_device.h"

namespace cktune::bundle {

inline std::unique_ptr<launch::Gpu> open_gpu(const Contents& contents, int index,
                                             Launching launching) {
  std::unique_ptr<launch::Gpu> gpu;
  if (contents.backend == "hip") {
    void* runtime = launch::open_library(
        {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"},
        std::string("The HIP runtime is missing. ") + launch::HipDevice::kAdvice);
    gpu = std::make_unique<launch::HipDevice>(runtime, index);
  } else if (launching == Launching::kAsGraph) {
    gpu = std::make_unique<CudaGraphDevice>(index);
  } else {
    gpu = std::make_unique<launch::CudaDevice>(index);
  }
  if (gpu->arch() != contents.arch) {
    throw Error("The bundle is for " + contents.arch + ", and the GPU is " + gpu->arch() +
                ". Tune and export for this one.");
  }
  return gpu;
}

inline void check_cpu(const Contents& contents, int index) {
  launch::check_index("cpu", index, 1);
  std::ifstream processors("/proc/cpuinfo");
  std::string flags;
  while (std::getline(processors, flags) && flags.rfind("flags", 0) != 0) continue;
  for (const std::string& feature : contents.cpu_features) {
    if ((flags + " ").find(" " + feature + " ") == std::string::npos) {
      throw Error("The bundle is for " + contents.arch + ", and this processor lacks " + feature +
                  ". Tune and export for this one.");
    }
  }
}

// The cores that this process may use: its affinity, and a container's quota.
inline unsigned usable_cores() {
  cpu_set_t allowed;
  const Integer cores = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
  std::ifstream limit("/sys/fs/cgroup/cpu.max");
  Integer quota, period;
  return limit >> quota >> period ? std::min(cores, (quota + period - 1) / period) : cores;
}

}  // namespace cktune::bundle
