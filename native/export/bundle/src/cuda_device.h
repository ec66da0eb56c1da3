// NVIDIA GPUs, through the driver. The primary context is the one that the CUDA runtime uses too.
#pragma once
#include <map>
#include <memory>
#include <string>

#include "cuda_capture.h"
#include "cuda_graphs.h"
#include "cuda_library.h"
#include "device.h"

namespace cktune::bundle {

class CudaDevice : public Device {
 public:
  CudaDevice(const Contents& contents, int index, Launching launching) : launching_(launching) {
    int count = 0, device = 0;
    if (const cuda::Status status = driver_.cuInit(0); status != cuda::kNoDevice) {
      check(status, "cuInit");
      check(driver_.cuDeviceGetCount(&count), "cuDeviceGetCount");
    }
    check_index("cuda", index, count);
    check(driver_.cuDeviceGet(&device, index), "cuDeviceGet");
    const auto attribute = [&](int which) {
      int value = 0;
      check(driver_.cuDeviceGetAttribute(&value, which, device), "cuDeviceGetAttribute");
      return value;
    };
    const int capability =
        10 * attribute(cuda::kCapabilityMajor) + attribute(cuda::kCapabilityMinor);
    check_arch(contents.arch, "sm" + std::to_string(capability));
    units_ = attribute(cuda::kMultiprocessorCount);
    check(driver_.cuDevicePrimaryCtxRetain(&context_, device), "cuDevicePrimaryCtxRetain");
    check(driver_.cuCtxGetId(context_, &context_id_), "cuCtxGetId");
  }

  // After cudaDeviceReset, or the driver's own exit, the graphs' handles point to nothing.
  ~CudaDevice() override {
    if (unsigned long long id = 0; driver_.cuCtxGetId(context_, &id) || id != context_id_) {
      static_cast<void>(graphs_.release());
    }
  }

  void* load(const std::string&, std::string image) override {
    const InContext in_context(*this);
    void* module = nullptr;
    check(driver_.cuModuleLoadData(&module, image.data()), "cuModuleLoadData");
    return module;
  }

  void bind(void* module, ReadyLaunch& launch) override {
    const InContext in_context(*this);
    check(driver_.cuModuleGetFunction(&launch.function, module, launch.entry.c_str()),
          "cuModuleGetFunction");
    // Only ever raised, since launches of the same function share it.
    if (unsigned& limit = shared_limits_[launch.function]; launch.shared_bytes > limit) {
      check(driver_.cuFuncSetAttribute(launch.function, cuda::kMaxDynamicSharedBytes,
                                       launch.shared_bytes),
            "cuFuncSetAttribute");
      limit = launch.shared_bytes;
    }
    for (const PlacedMap& map : launch.maps) encode(map, &launch.bytes[map.place]);
    if (launch.blocks_per_unit) fit_grid(launch);
  }

  void run(const std::vector<ReadyLaunch>& launches, const Addresses& addresses,
           void* stream) const override {
    const InContext in_context(*this);
    if (launches.size() > 1 && launching_ == Launching::kAsGraph) {
      if (const auto graph = graphs_->find(launches, addresses, stream)) {
        return graph->run(launches, addresses, stream);
      }
    }
    for (const ReadyLaunch& launch : launches) {
      CudaArguments arguments(driver_, launch, addresses);
      const Configuration configuration(launch, stream);
      check(driver_.cuLaunchKernelEx(&configuration.config, launch.function, arguments.table,
                                     nullptr),
            "cuLaunchKernelEx");
      if (launch.dependent && stream) start_early(driver_, stream);
    }
  }

 private:
  // Leaves the thread's current context as it was, since the caller may be using another GPU.
  class InContext {
   public:
    explicit InContext(const CudaDevice& device) : driver_(device.driver_) {
      void* current = nullptr;
      device.check(driver_.cuCtxGetCurrent(&current), "cuCtxGetCurrent");
      pushed_ = current != device.context_;
      if (pushed_) device.check(driver_.cuCtxPushCurrent(device.context_), "cuCtxPushCurrent");
    }
    InContext(const InContext&) = delete;

    ~InContext() {
      if (void* popped; pushed_) driver_.cuCtxPopCurrent(&popped);
    }

   private:
    const cuda::Driver& driver_;
    bool pushed_;
  };

  struct Configuration {
    Configuration(const ReadyLaunch& launch, void* stream) {
      std::copy_n(launch.blocks.begin(), 3, config.grid);
      std::copy_n(launch.threads.begin(), 3, config.block);
      config.shared_bytes = launch.shared_bytes;
      config.stream = stream;
      config.attributes = attributes;
      unsigned& count = config.attribute_count;
      if (launch.cluster > 1) {
        attributes[count++] = {cuda::kClusterDimension, {launch.cluster, 1, 1}};
      }
      if (launch.dependent) attributes[count++] = {cuda::kProgrammaticStreamSerialization, {1}};
    }
    Configuration(const Configuration&) = delete;

    cuda::LaunchAttribute attributes[2];
    cuda::LaunchConfig config{};
  };

  void check(cuda::Status status, const char* call) const { driver_.check(status, call); }

  // Each call then replaces only the map's address, so any aligned one will do here.
  void encode(const PlacedMap& map, char* to) const {
    using namespace cuda;
    static const std::map<Integer, int> kTypes{
        {1, kUint8}, {2, kUint16}, {4, kUint32}, {8, kUint64}};
    static const std::map<Integer, int> kSwizzles{
        {0, kSwizzleNone}, {32, kSwizzle32}, {64, kSwizzle64}, {128, kSwizzle128}};
    alignas(kTensorMapBytes) char encoded[kTensorMapBytes] = {};
    const std::vector<std::uint32_t> element_strides(map.box.size(), 1);
    check(
        driver_.cuTensorMapEncodeTiled(
            encoded, map.tf32 ? kTfloat32 : kTypes.at(map.element_bytes), map.sizes.size(), encoded,
            map.sizes.data(), map.stride_bytes.data(), map.box.data(), element_strides.data(),
            kInterleaveNone, kSwizzles.at(map.swizzle_bytes), kL2Promotion256, kFillNone),
        "cuTensorMapEncodeTiled");
    std::memcpy(to, encoded, kTensorMapBytes);
  }

  // A persistent kernel's blocks may wait for one another, so all must be resident together.
  void fit_grid(ReadyLaunch& launch) const {
    unsigned per_unit = launch.blocks_per_unit, &blocks = launch.blocks[0];
    if (int resident = 0; per_unit > 1) {
      check(driver_.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &resident, launch.function, launch.threads[0], launch.shared_bytes),
            "cuOccupancyMaxActiveBlocksPerMultiprocessor");
      per_unit = std::min<unsigned>(per_unit, resident);
    }
    blocks = std::min(blocks, per_unit * units_);
    blocks -= blocks % launch.cluster;
    if (int resident = 0; launch.cluster > 1) {
      // A cluster cannot span two groups of multiprocessors, so some may go unused.
      const Configuration configuration(launch, nullptr);
      check(driver_.cuOccupancyMaxActiveClusters(&resident, launch.function, &configuration.config),
            "cuOccupancyMaxActiveClusters");
      blocks = std::min(blocks, resident * launch.cluster);
    }
  }

  const CudaLibrary driver_;
  const Launching launching_;
  std::unique_ptr<CudaGraphs> graphs_ = std::make_unique<CudaGraphs>(driver_);
  void* context_ = nullptr;
  unsigned long long context_id_ = 0;
  unsigned units_ = 0;
  std::map<void*, unsigned> shared_limits_;
};

}  // namespace cktune::bundle
