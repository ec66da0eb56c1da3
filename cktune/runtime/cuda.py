"""NVIDIA GPUs, through the driver API. The primary context is shared with PyTorch."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from cuda.bindings import driver as cu

from cktune.errors import DeviceError, InputError
from cktune.model.arch import Backend, Clocks, DeviceModel, Roofline, architectures
from cktune.model.plan import Launch, TensorMap
from cktune.model.source import CodeObject
from cktune.model.types import DataType
from cktune.runtime import cuda_capture, nvml
from cktune.runtime.arguments import TENSOR_MAP_BYTES, ArgumentBlock
from cktune.runtime.stream_capture import StreamCapture

P = ParamSpec("P")
R = TypeVar("R")
_OLDEST_DRIVER = 13000


def _check(answer: tuple[Any, ...]) -> Any:
    """Every binding returns a status, then its results."""
    if status := answer[0]:
        raise DeviceError(f"{status.name}: {cu.cuGetErrorString(status)[1].decode()}")
    return answer[1] if len(answer) > 1 else None


def _in_context(
    method: Callable[Concatenate["CudaDevice", P], R],
) -> Callable[Concatenate["CudaDevice", P], R]:
    """Leaves the thread's current context as it was, since the caller may be using another GPU."""

    @functools.wraps(method)
    def wrapper(device: "CudaDevice", /, *args: P.args, **kwargs: P.kwargs) -> R:
        _check(cu.cuCtxPushCurrent(device.context))
        try:
            return method(device, *args, **kwargs)
        finally:
            cu.cuCtxPopCurrent()

    return wrapper


def device_count() -> int:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(
            "The NVIDIA driver (libcuda) is missing. Install version 580 or later."
        ) from None
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    _check((status,))
    if _check(cu.cuDriverGetVersion()) < _OLDEST_DRIVER:
        raise DeviceError("The NVIDIA driver is too old for CUDA 13. Install version 580 or later.")
    return int(_check(cu.cuDeviceGetCount()))


class CudaDevice:
    backend = Backend.CUDA

    def __init__(self, index: int) -> None:
        if index >= (count := device_count()):
            raise DeviceError(f"There is no cuda:{index}: the driver sees {count} NVIDIA GPU(s).")
        self.index, self.spec = index, f"cuda:{index}"
        self._handle = _check(cu.cuDeviceGet(index))
        name = _check(cu.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{p}") for p in ("MAJOR", "MINOR"))
        self.model = DeviceModel(name, f"sm{major}{minor}", self._attribute("MULTIPROCESSOR_COUNT"))
        if self.model.arch not in architectures():
            raise DeviceError(f"cktune has no kernels for {self.model}. Use --device cpu.")
        self.target = self.model.arch
        version = _check(cu.cuDriverGetVersion())
        self.driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self.reported_cache_bytes = self._attribute("L2_CACHE_SIZE")
        self._modules: dict[str, Any] = {}
        self.shared_limits: dict[int, int] = {}

    @functools.cached_property
    def context(self) -> Any:
        """Made on first use: a process that only lists or directs workers never pays for one."""
        return _check(cu.cuDevicePrimaryCtxRetain(self._handle))

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_check(cu.cuDeviceGetAttribute(attribute, self._handle)))

    @contextmanager
    def activated(self) -> Iterator[None]:
        _check(cu.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    @_in_context
    def available_bytes(self) -> int:
        return int(_check(cu.cuMemGetInfo()))

    @_in_context
    def allocate(self, size: int) -> int:
        answer = cu.cuMemAlloc(size)
        if answer[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise InputError(f"{self.spec} has no room for {size:,} more bytes.")
        return int(_check(answer))

    @_in_context
    def free(self, address: int) -> None:
        cu.cuMemFree(address)  # Fails only in a context that a fault has already ended.

    @_in_context
    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        _check(cu.cuMemcpyHtoDAsync(address, host_address, size, stream))
        _check(cu.cuStreamSynchronize(stream))

    @_in_context
    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        _check(cu.cuMemcpyDtoHAsync(host_address, address, size, stream))
        _check(cu.cuStreamSynchronize(stream))

    @_in_context
    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        _check(cu.cuMemcpyDtoDAsync(to, source, size, stream))

    @_in_context
    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        _check(cu.cuMemsetD8Async(address, byte, size, stream))

    @_in_context
    def bind(self, code: CodeObject, launch: Launch) -> "_CudaLaunch":
        if code.digest not in self._modules:
            self._modules[code.digest] = _check(cu.cuModuleLoadData(code.binary))
        name = (code.symbol or launch.entry).encode()
        function = _check(cu.cuModuleGetFunction(self._modules[code.digest], name))
        return _CudaLaunch(self, function, launch)

    @_in_context
    def create_stream(self) -> int:
        return int(_check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    @_in_context
    def synchronize(self, stream: int) -> None:
        _check(cu.cuStreamSynchronize(stream))

    @_in_context
    def _create_event(self) -> Any:
        return _check(cu.cuEventCreate(0))

    @contextmanager
    def event(self) -> Iterator[Any]:
        event = self._create_event()
        try:
            yield event
        finally:
            cu.cuEventDestroy(event)

    @_in_context
    def record(self, event: Any, stream: int) -> None:
        _check(cu.cuEventRecord(event, stream))

    @_in_context
    def elapsed_ms(self, start: Any, stop: Any) -> float:
        _check(cu.cuEventSynchronize(stop))
        return float(_check(cu.cuEventElapsedTime(start, stop)))

    @_in_context
    def capture(self, stream: int, enqueue: Callable[[], None]) -> "_CudaGraph":
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _check(cu.cuStreamBeginCapture(stream, mode))
        try:
            enqueue()
        finally:
            answer = cu.cuStreamEndCapture(stream)
        graph = _check(answer)
        executable = _check(cu.cuGraphInstantiate(graph, 0))
        _check(cu.cuGraphDestroy(graph))
        _check(cu.cuGraphUpload(executable, stream))  # Or the first replay would pay for it.
        return _CudaGraph(executable)

    @_in_context
    def capture_in_progress(self, stream: int) -> StreamCapture | None:
        # The default stream cannot be captured.
        if stream and cu.cuStreamIsCapturing(stream)[1]:
            return StreamCapture.of(cuda_capture.driver(), stream)
        return None

    def roofline(self, dtype: DataType) -> Roofline | None:
        per_clock = architectures()[self.model.arch].flops_per_clock.get(dtype)
        if per_clock is None:
            return None
        flops = per_clock * self.model.compute_units * self._attribute("CLOCK_RATE") * 1e3
        transfers = 2e3 * self._attribute("MEMORY_CLOCK_RATE")
        return Roofline(flops, transfers * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8)

    def clocks(self) -> Clocks | None:
        return nvml.clocks(self.bus_id().encode())

    def bus_id(self) -> str:
        return str(_check(cu.cuDeviceGetPCIBusId(32, self._handle)).split(b"\0")[0].decode())


class _CudaGraph:
    def __init__(self, executable: Any) -> None:
        self._executable = executable

    def launch(self, stream: int) -> None:
        _check(cu.cuGraphLaunch(self._executable, stream))

    def destroy(self) -> None:
        cu.cuGraphExecDestroy(self._executable)


class _CudaLaunch:
    """The hot path of the dispatcher: a call patches addresses and launches, nothing more."""

    def __init__(self, device: CudaDevice, function: Any, launch: Launch) -> None:
        self._context, self._context_handle = device.context, int(device.context)
        self._function = function
        self._arguments = ArgumentBlock(launch.arguments)
        self._maps = [
            (_encode(at, recipe), recipe.slot, recipe.offset)
            for at, recipe in self._arguments.tensor_maps
        ]
        # Only ever raised, since launches of the same function share it.
        if launch.shared_bytes > device.shared_limits.get(int(function), 0):
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _check(cu.cuFuncSetAttribute(function, limit, launch.shared_bytes))
            device.shared_limits[int(function)] = launch.shared_bytes
        self._config = config = _configure(launch)
        self._stream, self._dependent = 0, launch.dependent
        if per_unit := launch.blocks_per_unit:
            if per_unit > 1:
                occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
                per_unit = min(
                    per_unit, _check(occupancy(function, launch.threads, launch.shared_bytes))
                )
            blocks = min(launch.blocks, per_unit * device.model.compute_units)
            config.gridDimX = blocks - blocks % launch.cluster
            if launch.cluster > 1:
                # A cluster cannot span two groups of multiprocessors, so some may go unused.
                resident = _check(cu.cuOccupancyMaxActiveClusters(function, config))
                config.gridDimX = min(config.gridDimX, resident * launch.cluster)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        if int(cu.cuCtxGetCurrent()[1]) != self._context_handle:
            _check(cu.cuCtxPushCurrent(self._context))
            try:
                return self(addresses, stream)
            finally:
                cu.cuCtxPopCurrent()
        arguments = self._arguments
        for cell, slot, offset in arguments.pointers:
            cell.value = addresses[slot] + offset
        for tensor_map, slot, offset in self._maps:
            if (answer := cu.cuTensorMapReplaceAddress(tensor_map, addresses[slot] + offset))[0]:
                _check(answer)
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        _check(cu.cuLaunchKernelEx(self._config, self._function, arguments.table_address, 0))
        # The default stream cannot be captured.
        if self._dependent and stream and cu.cuStreamIsCapturing(stream)[1]:
            cuda_capture.start_early(stream)
        return None


def _configure(launch: Launch) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, *launch.blocks_yz
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, *launch.threads_yz
    config.sharedMemBytes = launch.shared_bytes
    attributes = []
    if launch.cluster > 1:
        attributes.append(cluster := cu.CUlaunchAttribute())
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
    if launch.dependent:
        attributes.append(overlap := cu.CUlaunchAttribute())
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _encode(place: int, recipe: TensorMap) -> Any:
    """Writes a tensor map at a host address. Each call then replaces only the map's pointer."""
    swizzle = f"{recipe.swizzle_bytes}B" if recipe.swizzle_bytes else "NONE"
    element = "TFLOAT32" if recipe.tf32 else f"UINT{8 * recipe.element_bytes}"
    tensor = (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(recipe.sizes),
        place,  # Any aligned address will do until the first call.
        [cu.cuuint64_t(size) for size in recipe.sizes],
        [cu.cuuint64_t(stride) for stride in recipe.stride_bytes],
    )
    options = (
        [cu.cuuint32_t(step) for step in recipe.steps or [1] * len(recipe.sizes)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if recipe.corners:  # They go innermost first, though cuda.h lists them as D, H, W.
        corners = map(list, recipe.corners)
        encoded = _check(cu.cuTensorMapEncodeIm2col(*tensor, *corners, *recipe.box, *options))
    else:
        box = [cu.cuuint32_t(side) for side in recipe.box]
        encoded = _check(cu.cuTensorMapEncodeTiled(*tensor, box, *options))
    ctypes.memmove(place, encoded.getPtr(), TENSOR_MAP_BYTES)
    return cu.CUtensorMap(_ptr=place)
