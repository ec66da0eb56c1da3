// The NVIDIA driver, loaded as the program runs, and a launch's arguments as it takes them.
#pragma once
#include <algorithm>
#include <string>

#include "cuda_driver.h"
#include "device.h"

namespace cktune::launch {

struct CudaError : DeviceError {
  CudaError(cuda::Status status, const std::string& message)
      : DeviceError(message), status(status) {}

  cuda::Status status;
};

class CudaLibrary : public cuda::Driver {
 public:
  CudaLibrary() : Driver{} {
    void* library =
        open_library({"libcuda.so.1"}, std::string("The NVIDIA driver is missing. ") + kAdvice);
    find_symbol(library, "cuGetProcAddress_v2", cuGetProcAddress_v2, kAdvice);
#define CKTUNE_FIND_AS_IN(name, version) \
  name = reinterpret_cast<decltype(name)>(find(#name, version))
#define CKTUNE_FIND(name) CKTUNE_FIND_AS_IN(name, std::min(version_, cuda::kInterfaceVersion))
    // A driver refuses to look anything up for a release later than its own.
    constexpr int kFirstWithLookUp = 12000;
    CKTUNE_FIND_AS_IN(cuDriverGetVersion, kFirstWithLookUp);
    if (cuDriverGetVersion(&version_) || version_ < cuda::kOldestVersion) fail_as_too_old();
    CKTUNE_FIND(cuInit);
    CKTUNE_FIND(cuGetErrorName);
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
    CKTUNE_FIND(cuTensorMapEncodeIm2col);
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
#undef CKTUNE_FIND_AS_IN
  }

  void check(cuda::Status status, const char* call) const {
    if (status) fail(status, call);
  }

  // A driver for CUDA 12 cannot run the code of CUDA 13, whose compiler signs it in a note.
  void check_new_enough_for(const std::string& image) const {
    if (version_ < 13000 && image.find("tools, release 13.") != std::string::npos) {
      fail_as_too_old();
    }
  }

 private:
  static constexpr const char* kAdvice = "Install version 580 or later.";
  int version_ = 0;

  [[noreturn]] static void fail_as_too_old() {
    throw DeviceError(std::string("The NVIDIA driver is too old. ") + kAdvice);
  }

  void* find(const char* name, int version) const {
    void* found = nullptr;
    int result = 0;
    if (cuGetProcAddress_v2(name, &found, version, 0, &result) || !found) {
      throw DeviceError(std::string("The NVIDIA driver lacks ") + name + ". " + kAdvice);
    }
    return found;
  }

  [[noreturn]] void fail(cuda::Status status, const char* call) const {
    const char *name = nullptr, *text = nullptr;
    cuGetErrorName(status, &name);
    cuGetErrorString(status, &text);
    throw CudaError(status, describe_failure(call, status, name, text));
  }
};

// Its tensor maps hold the call's addresses too.
struct CudaArguments : Arguments {
  CudaArguments(const CudaLibrary& driver, const ReadyLaunch& launch, Addresses addresses)
      : Arguments(launch, addresses) {
    for (const PlacedMap& map : launch.maps) {
      void* tensor = reinterpret_cast<void*>(addresses[map.slot] + map.offset);
      driver.check(driver.cuTensorMapReplaceAddress(bytes + map.place, tensor),
                   "cuTensorMapReplaceAddress");
    }
  }
};

}  // namespace cktune::launch
