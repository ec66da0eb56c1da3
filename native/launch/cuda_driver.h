// The part of the CUDA driver's interface that the launcher uses, so that building needs no
// toolkit.
#pragma once
#include <cstddef>
#include <cstdint>

namespace cktune::launch::cuda {

// Functions are asked for as they were in this release, whatever a later one has changed.
constexpr int kInterfaceVersion = 13000;
// The first release in which each of them has that same signature.
constexpr int kOldestVersion = 12030;

using Status = int;
constexpr Status kOutOfMemory = 2, kNoDevice = 100, kNotSupported = 801;

constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kClusterDimension = 4, kProgrammaticStreamSerialization = 6;
constexpr int kNotCapturing = 0, kCapturing = 1, kRelaxedCapture = 2;
constexpr unsigned char kProgrammaticPort = 1, kLaunchOrderPort = 2, kProgrammaticEdge = 1;

constexpr int kUint8 = 0, kUint16 = 1, kUint32 = 2, kUint64 = 4, kTfloat32 = 11;
constexpr int kSwizzleNone = 0, kSwizzle32 = 1, kSwizzle64 = 2, kSwizzle128 = 3;
constexpr int kInterleaveNone = 0, kL2Promotion128 = 2, kL2Promotion256 = 3, kFillNone = 0;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
  void *kernel, *context;
};

struct Edge {
  unsigned char from_port, to_port, type, reserved[5];
};

// Each member has the driver's own name.
struct Driver {
  Status (*cuGetProcAddress_v2)(const char* name, void** function, int version, std::uint64_t flags,
                                int* result);
  Status (*cuInit)(unsigned flags);
  Status (*cuDriverGetVersion)(int* version);
  Status (*cuGetErrorName)(Status status, const char** name);
  Status (*cuGetErrorString)(Status status, const char** text);
  Status (*cuDeviceGetCount)(int* count);
  Status (*cuDeviceGet)(int* device, int index);
  Status (*cuDeviceGetAttribute)(int* value, int attribute, int device);
  Status (*cuDevicePrimaryCtxRetain)(void** context, int device);
  Status (*cuCtxGetCurrent)(void** context);
  Status (*cuCtxGetId)(void* context, unsigned long long* id);
  Status (*cuCtxPushCurrent)(void* context);
  Status (*cuCtxPopCurrent)(void** context);
  Status (*cuModuleLoadData)(void** module, const void* image);
  Status (*cuModuleGetFunction)(void** function, void* module, const char* name);
  Status (*cuFuncSetAttribute)(void* function, int attribute, int value);
  Status (*cuOccupancyMaxActiveBlocksPerMultiprocessor)(int* blocks, void* function, int threads,
                                                        std::size_t shared_bytes);
  Status (*cuOccupancyMaxActiveClusters)(int* clusters, void* function, const LaunchConfig* config);
  Status (*cuTensorMapEncodeTiled)(void* map, int type, std::uint32_t rank, void* address,
                                   const std::uint64_t* sizes, const std::uint64_t* stride_bytes,
                                   const std::uint32_t* box, const std::uint32_t* element_strides,
                                   int interleave, int swizzle, int promotion, int fill);
  Status (*cuTensorMapEncodeIm2col)(void* map, int type, std::uint32_t rank, void* address,
                                    const std::uint64_t* sizes, const std::uint64_t* stride_bytes,
                                    const int* lower_corner, const int* upper_corner,
                                    std::uint32_t channels, std::uint32_t pixels,
                                    const std::uint32_t* element_strides, int interleave,
                                    int swizzle, int promotion, int fill);
  Status (*cuTensorMapReplaceAddress)(void* map, void* address);
  Status (*cuLaunchKernelEx)(const LaunchConfig* config, void* function, void** arguments,
                             void** extra);
  Status (*cuStreamIsCapturing)(void* stream, int* status);
  Status (*cuStreamGetCaptureInfo)(void* stream, int* status, std::uint64_t* id, void** graph,
                                   void* const** last, const Edge** edges, std::size_t* count);
  Status (*cuStreamGetId)(void* stream, unsigned long long* id);
  Status (*cuThreadExchangeStreamCaptureMode)(int* mode);
  Status (*cuGraphCreate)(void** graph, unsigned flags);
  Status (*cuGraphAddKernelNode)(void** node, void* graph, void* const* earlier, std::size_t count,
                                 const KernelNode* kernel);
  Status (*cuGraphKernelNodeSetAttribute)(void* node, int attribute, const unsigned (*value)[16]);
  Status (*cuGraphAddDependencies)(void* graph, void* const* from, void* const* to,
                                   const Edge* edges, std::size_t count);
  Status (*cuGraphRemoveDependencies)(void* graph, void* const* from, void* const* to,
                                      const Edge* edges, std::size_t count);
  Status (*cuGraphNodeGetDependencies)(void* node, void** earlier, Edge* edges, std::size_t* count);
  Status (*cuGraphInstantiateWithFlags)(void** executable, void* graph, unsigned long long flags);
  Status (*cuGraphExecKernelNodeSetParams)(void* executable, void* node, const KernelNode* kernel);
  Status (*cuGraphLaunch)(void* executable, void* stream);
  Status (*cuGraphExecDestroy)(void* executable);
  Status (*cuGraphDestroy)(void* graph);
};

}  // namespace cktune::launch::cuda
