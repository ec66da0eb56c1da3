// Compiles only if the launcher's declarations of the CUDA driver agree with NVIDIA's header.
#include <type_traits>

#include "cuda_driver.h"
// These are macros in cuda.h, so ours are named first.
using AddKernelNode = decltype(cktune::launch::cuda::Driver::cuGraphAddKernelNode);
using AddDependencies = decltype(cktune::launch::cuda::Driver::cuGraphAddDependencies);
using RemoveDependencies = decltype(cktune::launch::cuda::Driver::cuGraphRemoveDependencies);
using GetDependencies = decltype(cktune::launch::cuda::Driver::cuGraphNodeGetDependencies);
using GetCaptureInfo = decltype(cktune::launch::cuda::Driver::cuStreamGetCaptureInfo);
using SetParams = decltype(cktune::launch::cuda::Driver::cuGraphExecKernelNodeSetParams);
using PushCurrent = decltype(cktune::launch::cuda::Driver::cuCtxPushCurrent);
using PopCurrent = decltype(cktune::launch::cuda::Driver::cuCtxPopCurrent);
#include <cuda.h>

using namespace cktune::launch::cuda;

// How a value is passed: its size, whether it is an address, and the size of what that points to.
template <class Ours, class Theirs>
constexpr bool passed_alike() {
  if constexpr (std::is_pointer_v<Ours> && !std::is_void_v<std::remove_pointer_t<Ours>>) {
    return sizeof(*Ours()) == sizeof(*Theirs());
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  }
}

template <class... Ours, class... Theirs>
constexpr bool alike(Status (*)(Ours...), CUresult (*)(Theirs...)) {
  return (passed_alike<Ours, Theirs>() && ...);
}

#define ALIKE(name) static_assert(alike(decltype(Driver::name){}, name))
ALIKE(cuGetProcAddress_v2);
ALIKE(cuInit);
ALIKE(cuDriverGetVersion);
ALIKE(cuGetErrorName);
ALIKE(cuGetErrorString);
ALIKE(cuDeviceGetCount);
ALIKE(cuDeviceGet);
ALIKE(cuDeviceGetAttribute);
ALIKE(cuDevicePrimaryCtxRetain);
ALIKE(cuCtxGetCurrent);
ALIKE(cuCtxGetId);
ALIKE(cuModuleLoadData);
ALIKE(cuModuleGetFunction);
ALIKE(cuFuncSetAttribute);
ALIKE(cuOccupancyMaxActiveBlocksPerMultiprocessor);
ALIKE(cuOccupancyMaxActiveClusters);
ALIKE(cuTensorMapEncodeTiled);
ALIKE(cuTensorMapEncodeIm2col);
ALIKE(cuTensorMapReplaceAddress);
ALIKE(cuLaunchKernelEx);
ALIKE(cuStreamIsCapturing);
ALIKE(cuStreamGetId);
ALIKE(cuThreadExchangeStreamCaptureMode);
ALIKE(cuGraphCreate);
ALIKE(cuGraphKernelNodeSetAttribute);
ALIKE(cuGraphInstantiateWithFlags);
ALIKE(cuGraphLaunch);
ALIKE(cuGraphExecDestroy);
ALIKE(cuGraphDestroy);
static_assert(alike(AddKernelNode{}, cuGraphAddKernelNode));
static_assert(alike(AddDependencies{}, cuGraphAddDependencies));
static_assert(alike(RemoveDependencies{}, cuGraphRemoveDependencies));
static_assert(alike(GetDependencies{}, cuGraphNodeGetDependencies));
static_assert(alike(GetCaptureInfo{}, cuStreamGetCaptureInfo));
static_assert(alike(SetParams{}, cuGraphExecKernelNodeSetParams));
static_assert(alike(PushCurrent{}, cuCtxPushCurrent) && alike(PopCurrent{}, cuCtxPopCurrent));

static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY &&
              kNotSupported == CUDA_ERROR_NOT_SUPPORTED);
static_assert(kNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kClusterDimension == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(kProgrammaticStreamSerialization ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kCapturing == CU_STREAM_CAPTURE_STATUS_ACTIVE);
static_assert(kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kProgrammaticPort == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC);
static_assert(kLaunchOrderPort == CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER);
static_assert(kProgrammaticEdge == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
static_assert(kUint8 == CU_TENSOR_MAP_DATA_TYPE_UINT8);
static_assert(kUint16 == CU_TENSOR_MAP_DATA_TYPE_UINT16);
static_assert(kUint32 == CU_TENSOR_MAP_DATA_TYPE_UINT32);
static_assert(kUint64 == CU_TENSOR_MAP_DATA_TYPE_UINT64);
static_assert(kTfloat32 == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32);
static_assert(kSwizzleNone == CU_TENSOR_MAP_SWIZZLE_NONE);
static_assert(kSwizzle32 == CU_TENSOR_MAP_SWIZZLE_32B);
static_assert(kSwizzle64 == CU_TENSOR_MAP_SWIZZLE_64B);
static_assert(kSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(kInterleaveNone == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(kL2Promotion128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(kL2Promotion256 == CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
static_assert(kFillNone == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

static_assert(sizeof(CUtensorMap) == 128 && alignof(CUtensorMap) <= 128);
static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(offsetof(LaunchConfig, grid) == offsetof(CUlaunchConfig, gridDimX));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));
static_assert(offsetof(KernelNode, grid) == offsetof(CUDA_KERNEL_NODE_PARAMS, gridDimX));
static_assert(offsetof(KernelNode, block) == offsetof(CUDA_KERNEL_NODE_PARAMS, blockDimX));
static_assert(offsetof(KernelNode, shared_bytes) ==
              offsetof(CUDA_KERNEL_NODE_PARAMS, sharedMemBytes));
static_assert(offsetof(KernelNode, arguments) == offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams));
static_assert(offsetof(Edge, from_port) == offsetof(CUgraphEdgeData, from_port));
static_assert(offsetof(Edge, type) == offsetof(CUgraphEdgeData, type));
