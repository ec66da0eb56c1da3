// The CPU as a device. Its kernels and its thread pool are shared libraries of the bundle.
#pragma once
#include <sched.h>

#include <fstream>
#include <sstream>
#include <string>

#include "device.h"

namespace cktune::bundle {

class CpuDevice : public Device {
 public:
  CpuDevice(const Contents& contents, int index) {
    check_index("cpu", index, 1);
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

  void use_thread_pool(void* module) {
    find_symbol(module, "cktune_run_grid", run_grid_, "Export the bundle again.");
  }

  void* load(const std::string& path, std::string) override {
    return open_library({path.c_str()}, "Cannot load a kernel of the bundle.");
  }

  void bind(void* module, ReadyLaunch& launch) override {
    launch.function = dlsym(module, ("cktune_" + launch.entry).c_str());
    if (!launch.function) throw Error("A kernel of the bundle has no " + launch.entry + ".");
    if (launch.blocks_per_unit) launch.blocks[0] = std::min(launch.blocks[0], threads_);
  }

  void run(const std::vector<ReadyLaunch>& launches, const Addresses& addresses,
           void*) const override {
    for (const ReadyLaunch& launch : launches) {
      const Arguments arguments(launch, addresses);
      if (run_grid_(launch.function, arguments.table, launch.blocks[0], launch.shared_bytes,
                    threads_)) {
        throw Error("There is no memory left for a kernel's threads or scratch space.");
      }
    }
  }

 private:
  // The cores that this process may use: its affinity, and a container's quota.
  static unsigned usable_cores() {
    cpu_set_t allowed;
    const Integer cores = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    std::ifstream limit("/sys/fs/cgroup/cpu.max");
    Integer quota, period;
    return limit >> quota >> period ? std::min(cores, (quota + period - 1) / period) : cores;
  }

  const unsigned threads_ = usable_cores();
  int (*run_grid_)(void* entry, void* const* arguments, long long blocks, long long shared_bytes,
                   long long threads) = nullptr;
};

}  // namespace cktune::bundle
