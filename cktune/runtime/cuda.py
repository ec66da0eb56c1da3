"""NVIDIA GPUs, through the driver API. The primary context is shared with PyTorch."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from cuda.bindings import driver as cu

from cktune.errors import DeviceError, InputError, UnsupportedGpuError
from cktune.model.arch import Backend, Clocks, DeviceModel, Roofline, architectures
from cktune.model.plan import Launch
from cktune.model.source import CodeObject
from cktune.model.types import DataType
from cktune.runtime import nvml
from cktune.runtime.device import BoundLaunch
from cktune.runtime.launcher import GpuLauncher, native
from cktune.runtime.stream_capture import Driver, StreamCapture
from cktune.wording import counted

P = ParamSpec("P")
R = TypeVar("R")
_CUDA_MAJOR = cu.CUDA_VERSION // 1000
# For each major release of the bindings: the oldest driver's CUDA version, and its own number.
# The launcher needs the graph edges of CUDA 12.3.
_OLDEST_DRIVER, _OLDEST_DRIVER_NAME = (12030, 545) if _CUDA_MAJOR == 12 else (13000, 580)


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


@functools.cache
def _driver() -> Driver:
    return Driver(ctypes.CDLL("libcuda.so.1"), "cu")


def device_count() -> int:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(
            "The NVIDIA driver (libcuda) is missing. "
            f"Install version {_OLDEST_DRIVER_NAME} or later."
        ) from None
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    _check((status,))
    if _check(cu.cuDriverGetVersion()) < _OLDEST_DRIVER:
        other_way = "" if _CUDA_MAJOR == 12 else " From 545 on, the nvidia-cu12 extra works."
        raise DeviceError(
            f"The NVIDIA driver is too old for CUDA {_CUDA_MAJOR}. "
            f"Install version {_OLDEST_DRIVER_NAME} or later.{other_way}"
        )
    return int(_check(cu.cuDeviceGetCount()))


class CudaDevice:
    backend = Backend.CUDA

    def __init__(self, index: int) -> None:
        if index >= (count := device_count()):
            raise DeviceError(
                f"There is no cuda:{index}: the driver sees {counted(count, 'NVIDIA GPU')}."
            )
        self.index, self.spec = index, f"cuda:{index}"
        self._handle = _check(cu.cuDeviceGet(index))
        name = _check(cu.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{p}") for p in ("MAJOR", "MINOR"))
        self.model = DeviceModel(name, f"sm{major}{minor}", self._attribute("MULTIPROCESSOR_COUNT"))
        if self.model.arch not in architectures():
            raise UnsupportedGpuError(f"cktune has no kernels for {self.model}. Use --device cpu.")
        self.target = self.model.arch
        version = _check(cu.cuDriverGetVersion())
        self.driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self.reported_cache_bytes = self._attribute("L2_CACHE_SIZE")

    @functools.cached_property
    def context(self) -> Any:
        """Made on first use: a process that only lists or directs workers never pays for one."""
        return _check(cu.cuDevicePrimaryCtxRetain(self._handle))

    @functools.cached_property
    def _launcher(self) -> GpuLauncher:
        return GpuLauncher(native().open_cuda(self.index))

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
        """Finalizers call it, even during a capture. It fails only after a kernel's fault."""
        with suppress(DeviceError), _driver().relaxed_capture_mode():
            cu.cuMemFree(address)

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

    def bind(self, code: CodeObject, launch: Launch) -> BoundLaunch:
        return self._launcher.bind(code, launch)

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

    def capture_in_progress(self, stream: int) -> StreamCapture | None:
        # The default stream cannot be captured.
        if stream and self._launcher.is_capturing(stream):
            with self.activated():
                return StreamCapture.of(_driver(), stream)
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
