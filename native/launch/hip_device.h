// AMD GPUs, through the HIP runtime. Its interface is declared here, so that building needs no
// ROCm.
#pragma once
#include <cstring>
#include <string>

#include "device.h"

namespace cktune::launch {

class HipDevice : public Gpu {
 public:
  static constexpr const char* kAdvice =
      "Install ROCm 6.0 or later, and add its lib folder to LD_LIBRARY_PATH.";

  // `runtime` is the loaded libamdhip64 that the caller's streams and memory belong to.
  HipDevice(void* runtime, int index) : index_(index) {
    find_functions(runtime);
    int count = 0;
    if (const Status status = hip_.hipGetDeviceCount(&count); status != kNoDevice) {
      check(status, "hipGetDeviceCount");
    }
    check_index("hip", index, count);
    Properties properties{};
    check(hip_.hipGetDevicePropertiesR0600(&properties, index), "hipGetDeviceProperties");
    const std::string target = properties.arch_name;  // Such as gfx942:sramecc+:xnack-.
    arch_ = target.substr(0, target.find(':'));
    units_ = properties.compute_units;
  }

  void* load(std::string image) override {
    const OnDevice on_device(*this);
    // The runtime may go on reading an image for as long as its module is loaded.
    const auto* kept = new std::string(std::move(image));
    void* module = nullptr;
    check(hip_.hipModuleLoadData(&module, kept->data()), "hipModuleLoadData");
    return module;
  }

  void bind(void* module, ReadyLaunch& launch) override {
    const OnDevice on_device(*this);
    check(hip_.hipModuleGetFunction(&launch.function, module, launch.entry.c_str()),
          "hipModuleGetFunction");
    if (int resident = 0; launch.blocks_per_unit) {
      check(hip_.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
                &resident, launch.function, launch.threads[0], launch.shared_bytes),
            "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor");
      // A kernel that cannot be resident at all is left for the launch to explain.
      const unsigned per_unit = std::clamp<unsigned>(resident, 1, launch.blocks_per_unit);
      launch.blocks[0] = std::min(launch.blocks[0], per_unit * units_);
    }
  }

  void run(const std::vector<ReadyLaunch>& launches, Addresses addresses,
           void* stream) const override {
    const OnDevice on_device(*this);
    const auto tag = [](std::uintptr_t value) { return reinterpret_cast<void*>(value); };
    for (const ReadyLaunch& launch : launches) {
      Arguments arguments(launch, addresses);
      std::size_t size = launch.bytes.size();
      void* extra[] = {tag(kBufferPointer), arguments.bytes, tag(kBufferSize), &size, tag(kEnd)};
      const auto &blocks = launch.blocks, &threads = launch.threads;
      check(hip_.hipModuleLaunchKernel(launch.function, blocks[0], blocks[1], blocks[2], threads[0],
                                       threads[1], threads[2], launch.shared_bytes, stream, nullptr,
                                       extra),
            "hipModuleLaunchKernel");
    }
  }

  bool is_capturing(void* stream) const override {
    const OnDevice on_device(*this);
    int status = 0;
    check(hip_.hipStreamIsCapturing(stream, &status), "hipStreamIsCapturing");
    return status != 0;
  }

 private:
  using Status = int;
  static constexpr Status kNoDevice = 100;
  static constexpr std::uintptr_t kBufferPointer = 1, kBufferSize = 2, kEnd = 3;

  // hipDeviceProp_tR0600, whose layout is fixed from ROCm 6.0 on.
  struct alignas(8) Properties {
    char before_units[388];
    int compute_units;
    char before_arch_name[768];
    char arch_name[256];
    char rest[56];
  };

  // Each member has the runtime's own name.
  struct Runtime {
    const char* (*hipGetErrorName)(Status status);
    const char* (*hipGetErrorString)(Status status);
    Status (*hipGetLastError)();
    Status (*hipGetDeviceCount)(int* count);
    Status (*hipGetDevice)(int* index);
    Status (*hipSetDevice)(int index);
    Status (*hipGetDevicePropertiesR0600)(Properties* properties, int index);
    Status (*hipStreamIsCapturing)(void* stream, int* status);
    Status (*hipModuleLoadData)(void** module, const void* image);
    Status (*hipModuleGetFunction)(void** function, void* module, const char* name);
    Status (*hipModuleOccupancyMaxActiveBlocksPerMultiprocessor)(int* blocks, void* function,
                                                                 int threads,
                                                                 std::size_t shared_bytes);
    Status (*hipModuleLaunchKernel)(void* function, unsigned blocks_x, unsigned blocks_y,
                                    unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                                    unsigned threads_z, unsigned shared_bytes, void* stream,
                                    void** table, void** extra);
  };

  // Leaves the thread's current device as it was, since the caller may be using another GPU.
  class OnDevice {
   public:
    explicit OnDevice(const HipDevice& device) : device_(device) {
      device.check(device.hip_.hipGetDevice(&previous_), "hipGetDevice");
      if (previous_ != device.index_) {
        device.check(device.hip_.hipSetDevice(device.index_), "hipSetDevice");
      }
    }
    OnDevice(const OnDevice&) = delete;

    ~OnDevice() {
      if (previous_ != device_.index_) device_.hip_.hipSetDevice(previous_);
    }

   private:
    const HipDevice& device_;
    int previous_ = 0;
  };

  void find_functions(void* runtime) {
#define CKTUNE_FIND(name) find_symbol(runtime, #name, hip_.name, kAdvice)
    CKTUNE_FIND(hipGetErrorName);
    CKTUNE_FIND(hipGetErrorString);
    CKTUNE_FIND(hipGetLastError);
    CKTUNE_FIND(hipGetDeviceCount);
    CKTUNE_FIND(hipGetDevice);
    CKTUNE_FIND(hipSetDevice);
    CKTUNE_FIND(hipGetDevicePropertiesR0600);
    CKTUNE_FIND(hipStreamIsCapturing);
    CKTUNE_FIND(hipModuleLoadData);
    CKTUNE_FIND(hipModuleGetFunction);
    CKTUNE_FIND(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor);
    CKTUNE_FIND(hipModuleLaunchKernel);
#undef CKTUNE_FIND
  }

  void check(Status status, const char* call) const {
    if (!status) return;
    hip_.hipGetLastError();  // Clears the error, or the next library to check would report it.
    throw DeviceError(describe_failure(call, status, hip_.hipGetErrorName(status),
                                       hip_.hipGetErrorString(status)));
  }

  Runtime hip_{};
  int index_;
  unsigned units_ = 0;
};

}  // namespace cktune::launch
