// The NVIDIA driver, loaded as the program runs, and a launch's arguments as it takes them.
#pragma once
#include <string>

#include "cuda_driver.h"
#include "device.h"

namespace cktune::bundle {

struct CudaError : Error {
  CudaError(cuda::Status status, const std::string& message) : Error(message), status(status) {}

  cuda::Status status;
};

class CudaLibrary : public cuda::Driver {
 public:
  CudaLibrary() : Driver{} {
    const std::string advice = "Install version 580 or later.";
    void* library = open_library({"libcuda.so.1"}, "The NVIDIA driver is missing. " + advice);
    find_symbol(library, "cuGetProcAddress_v2", cuGetProcAddress_v2, advice);
    const auto find = [&](const char* name, auto& function, int version) {
      void* found = nullptr;
      int result = 0;
      if (cuGetProcAddress_v2(name, &found, version, 0, &result) || !found) {
        throw Error(std::string("The NVIDIA driver lacks ") + name + ". " + advice);
      }
      function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(found);
    };
    // A driver refuses to look anything up for a release later than its own.
    constexpr int kFirstWithLookUp = 12000;
    find("cuDriverGetVersion", cuDriverGetVersion, kFirstWithLookUp);
    if (int version = 0; cuDriverGetVersion(&version) || version < cuda::kInterfaceVersion) {
      throw Error("The NVIDIA driver is too old. " + advice);
    }
#define CKTUNE_FIND(name) find(#name, name, cuda::kInterfaceVersion)
    CKTUNE_FIND(cuInit);
    CKTUNE_FIND(cuGetErrorString);
    CKTUNE_FIND(cuDeviceGetCount);
    CKTUNE_FIND(cuDeviceGet);
    CKTUNE_FIND(cuDeviceGetAttribute);
    CKTUNE_FIND(cuDevicePrimaryCtxRetain);
    CKTUNE_FIND(cuCtxGetCurrent);
    CKTUNE_FIND(cuCtxGetId);
    CKTUNE_FIND(cuCtxPushCurrent);
    CKTUNE_FIND(cuCtxPopCurrent);
    CKTUNE_FIND(cuModuleLoadData);
    CKTUNE_FIND(cuModuleGetFunction);
    CKTUNE_FIND(cuFuncSetAttribute);
    CKTUNE_FIND(cuOccupancyMaxActiveBlocksPerMultiprocessor);
    CKTUNE_FIND(cuOccupancyMaxActiveClusters);
    CKTUNE_FIND(cuTensorMapEncodeTiled);
    CKTUNE_FIND(cuTensorMapReplaceAddress);
    CKTUNE_FIND(cuLaunchKernelEx);
    CKTUNE_FIND(cuStreamIsCapturing);
    CKTUNE_FIND(cuStreamGetCaptureInfo);
    CKTUNE_FIND(cuStreamGetId);
    CKTUNE_FIND(cuThreadExchangeStreamCaptureMode);
    CKTUNE_FIND(cuGraphCreate);
    CKTUNE_FIND(cuGraphAddKernelNode);
    CKTUNE_FIND(cuGraphKernelNodeSetAttribute);
    CKTUNE_FIND(cuGraphAddDependencies);
    CKTUNE_FIND(cuGraphRemoveDependencies);
    CKTUNE_FIND(cuGraphNodeGetDependencies);
    CKTUNE_FIND(cuGraphInstantiateWithFlags);
    CKTUNE_FIND(cuGraphExecKernelNodeSetParams);
    CKTUNE_FIND(cuGraphLaunch);
    CKTUNE_FIND(cuGraphExecDestroy);
    CKTUNE_FIND(cuGraphDestroy);
#undef CKTUNE_FIND
  }

  void check(cuda::Status status, const char* call) const {
    if (!status) return;
    const char* text = nullptr;
    cuGetErrorString(status, &text);
    throw CudaError(status, std::string(call) + " failed with " + std::to_string(status) + ": " +
                                (text ? text : "an unknown error") + ".");
  }
};

// Its tensor maps hold the call's addresses too.
struct CudaArguments : Arguments {
  CudaArguments(const CudaLibrary& driver, const ReadyLaunch& launch, const Addresses& addresses)
      : Arguments(launch, addresses) {
    for (const PlacedMap& map : launch.maps) {
      void* tensor = reinterpret_cast<void*>(addresses[map.slot] + map.offset);
      driver.check(driver.cuTensorMapReplaceAddress(bytes + map.place, tensor),
                   "cuTensorMapReplaceAddress");
    }
  }
};

}  // namespace cktune::bundle
