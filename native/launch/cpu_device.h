// The CPU as a device. Its kernels and its thread pool are shared libraries.
#pragma once
#include <string>

#include "device.h"

namespace cktune::launch {

class CpuDevice : public Device {
 public:
  // `pool` is the loaded library of native/host/pool.cpp.
  CpuDevice(void* pool, unsigned threads) : threads_(threads) {
    find_symbol(pool, "cktune_run_grid", run_grid_, "The thread pool's library is damaged.");
  }

  void bind(void* module, ReadyLaunch& launch) override {
    launch.function = dlsym(module, ("cktune_" + launch.entry).c_str());
    if (!launch.function)
      throw DeviceError("The compiled code has no kernel " + launch.entry + ".");
    if (launch.blocks_per_unit) launch.blocks[0] = std::min(launch.blocks[0], threads_);
  }

  void run(const std::vector<ReadyLaunch>& launches, Addresses addresses, void*) const override {
    for (const ReadyLaunch& launch : launches) {
      const Arguments arguments(launch, addresses);
      if (run_grid_(launch.function, arguments.table, launch.blocks[0], launch.shared_bytes,
                    threads_)) {
        throw DeviceError("There is no memory left for a kernel's threads or scratch space.");
      }
    }
  }

 private:
  const unsigned threads_;
  int (*run_grid_)(void* entry, void* const* arguments, long long blocks, long long shared_bytes,
                   long long threads) = nullptr;
};

}  // namespace cktune::launch
