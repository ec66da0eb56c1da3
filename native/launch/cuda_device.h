// NVIDIA GPUs, through the driver. The primary context is the one that the CUDA runtime uses too.
#pragma once
#include <map>
#include <string>

#include "cuda_capture.h"
#include "cuda_library.h"
#include "device.h"

namespace cktune::launch {

class CudaDevice : public Gpu {
 public:
  explicit CudaDevice(int index) {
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
    arch_ = "sm" + std::to_string(capability);
    units_ = attribute(cuda::kMultiprocessorCount);
    check(driver_.cuDevicePrimaryCtxRetain(&context_, device), "cuDevicePrimaryCtxRetain");
  }

  void* load(std::string image) override {
    driver_.check_new_enough_for(image);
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

  void run(const std::vector<ReadyLaunch>& launches, Addresses addresses,
           void* stream) const override {
    const InContext in_context(*this);
    for (const ReadyLaunch& launch : launches) {
      CudaArguments arguments(driver_, launch, addresses);
      const Configuration configuration(launch, stream);
      check(driver_.cuLaunchKernelEx(&configuration.config, launch.function, arguments.table,
                                     nullptr),
            "cuLaunchKernelEx");
      if (launch.dependent && stream) start_early(driver_, stream);
    }
  }

  bool is_capturing(void* stream) const override {
    const InContext in_context(*this);
    int status = cuda::kNotCapturing;
    // It fails for the legacy stream while another is being captured, and a launch then says so.
    return !driver_.cuStreamIsCapturing(stream, &status) && status != cuda::kNotCapturing;
  }

 protected:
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

  const CudaLibrary driver_;
  void* context_ = nullptr;

 private:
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

  static int element_type(const PlacedMap& map) {
    if (map.tf32) return cuda::kTfloat32;
    switch (map.element_bytes) {
      case 1:
        return cuda::kUint8;
      case 2:
        return cuda::kUint16;
      case 4:
        return cuda::kUint32;
      case 8:
        return cuda::kUint64;
    }
    throw DeviceError("A tensor map's elements must have 1, 2, 4 or 8 bytes.");
  }

  static int swizzle_mode(const PlacedMap& map) {
    switch (map.swizzle_bytes) {
      case 0:
        return cuda::kSwizzleNone;
      case 32:
        return cuda::kSwizzle32;
      case 64:
        return cuda::kSwizzle64;
      case 128:
        return cuda::kSwizzle128;
    }
    throw DeviceError("A tensor map's swizzle must be 32, 64 or 128 bytes, or none.");
  }

  // The driver reads as many numbers from each list as the rank implies.
  static void check_lengths(const PlacedMap& map) {
    const std::size_t rank = map.sizes.size();
    const bool box_fits = map.lower_corner.empty()
                              ? map.box.size() == rank
                              : map.box.size() == 2 && map.lower_corner.size() + 2 == rank &&
                                    map.upper_corner.size() + 2 == rank;
    const bool steps_fit = map.steps.empty() || map.steps.size() == rank;
    if (!box_fits || !steps_fit || map.stride_bytes.size() + 1 != rank) {
      throw DeviceError("A tensor map's strides, steps and box must suit its rank.");
    }
  }

  // Each call then replaces only the map's address, so any aligned one will do here.
  void encode(const PlacedMap& map, char* to) const {
    using namespace cuda;
    check_lengths(map);
    alignas(kTensorMapBytes) char encoded[kTensorMapBytes] = {};
    const std::uint32_t rank = map.sizes.size();
    const std::vector<std::uint32_t> ones(rank, 1);
    const std::uint32_t* steps = map.steps.empty() ? ones.data() : map.steps.data();
    const int type = element_type(map), swizzle = swizzle_mode(map);
    if (map.lower_corner.empty()) {
      // 256-byte promotion streams a matrix up to 5% faster if its lines start on the cache's, and
      // up to a tenth slower if they do not.
      const bool aligned = map.stride_bytes.empty() || map.stride_bytes[0] % 128 == 0;
      const int promotion = aligned ? kL2Promotion256 : kL2Promotion128;
      check(driver_.cuTensorMapEncodeTiled(encoded, type, rank, encoded, map.sizes.data(),
                                           map.stride_bytes.data(), map.box.data(), steps,
                                           kInterleaveNone, swizzle, promotion, kFillNone),
            "cuTensorMapEncodeTiled");
    } else {
      // The corners go innermost first, though cuda.h lists them as D, H, W.
      check(driver_.cuTensorMapEncodeIm2col(encoded, type, rank, encoded, map.sizes.data(),
                                            map.stride_bytes.data(), map.lower_corner.data(),
                                            map.upper_corner.data(), map.box[0], map.box[1], steps,
                                            kInterleaveNone, swizzle, kL2Promotion256, kFillNone),
            "cuTensorMapEncodeIm2col");
    }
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

  unsigned units_ = 0;
  std::map<void*, unsigned> shared_limits_;
};

}  // namespace cktune::launch
