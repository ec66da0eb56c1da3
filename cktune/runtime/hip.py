"""AMD GPUs, through hip-python 7 or 10."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from hip import hip

from cktune import rocm
from cktune.compile.amd_dies import with_dies
from cktune.errors import DeviceError, InputError, UnsupportedGpuError
from cktune.model.arch import Backend, Clocks, DeviceModel, Roofline, architectures
from cktune.model.plan import Launch
from cktune.model.source import CodeObject
from cktune.model.types import DataType
from cktune.runtime.device import BoundLaunch
from cktune.runtime.launcher import GpuLauncher, native
from cktune.runtime.stream_capture import Driver, StreamCapture
from cktune.wording import counted

P = ParamSpec("P")
R = TypeVar("R")
_OLDEST_RUNTIME = (6, 2)

# HIP reports a memory clock but not the kind of memory: HBM2e, HBM3 and HBM3E here.
_TRANSFERS_PER_CLOCK = {"gfx90a": 2, "gfx942": 4, "gfx950": 4}


def _check(answer: tuple[Any, ...]) -> Any:
    """Every binding returns a status, then its results."""
    if status := answer[0]:
        hip.hipGetLastError()  # Or the next library to look would take the error for its own.
        raise DeviceError(f"{status.name}: {hip.hipGetErrorString(status)[1]}")
    return answer[1] if len(answer) > 1 else None


def _on_device(
    method: Callable[Concatenate["HipDevice", P], R],
) -> Callable[Concatenate["HipDevice", P], R]:
    """Leaves the thread's current device as it was, since the caller may be using another GPU."""

    @functools.wraps(method)
    def wrapper(device: "HipDevice", /, *args: P.args, **kwargs: P.kwargs) -> R:
        if (previous := _check(hip.hipGetDevice())) == device.index:
            return method(device, *args, **kwargs)
        _check(hip.hipSetDevice(device.index))
        try:
            return method(device, *args, **kwargs)
        finally:
            hip.hipSetDevice(previous)

    return wrapper


def device_count() -> int:
    try:
        _runtimes_of_bindings()
        answer = hip.hipGetDeviceCount()
    except (RuntimeError, OSError):
        raise DeviceError(
            "The HIP runtime (libamdhip64.so) is missing. Install ROCm 6.2 or later, or a ROCm "
            "build of PyTorch, and hip-python 10 or later. If ROCm is in an unusual folder, set "
            "ROCM_PATH to it."
        ) from None
    if answer[0] == hip.hipError_t.hipErrorNoDevice:
        return 0
    count = int(_check(answer))
    if (version := _runtime_version()) < _OLDEST_RUNTIME:
        raise DeviceError(
            f"HIP {version[0]}.{version[1]} is too old: it replays a graph one launch at a time, "
            "so a short kernel's time would be the host's. Install ROCm 6.2 or later."
        )
    return count


def _runtime_version() -> tuple[int, int, int]:
    version = int(_check(hip.hipRuntimeGetVersion()))
    return version // 10_000_000, version // 100_000 % 100, version % 100_000


@functools.cache
def _runtimes_of_bindings() -> set[str]:
    """The bindings load their runtime in their first call, unless it is already loaded."""
    rocm.redirect_bindings()
    before = rocm.loaded_runtimes()
    hip.hipGetDeviceCount()
    return rocm.loaded_runtimes() - before or before


@functools.cache
def _driver() -> Driver:
    """The copy that the bindings have loaded. Loading one by its name could bring in another."""
    if len(_runtimes_of_bindings()) > 1:
        rocm.check_one_runtime()
    (path,) = _runtimes_of_bindings()
    return Driver(ctypes.CDLL(path), "hip")


def _read_properties(index: int) -> Any:
    try:
        return _check(hip.hipGetDeviceProperties(index))
    except TypeError:  # Version 7 fills a structure that the caller makes.
        properties = hip.hipDeviceProp_t()
        _check(hip.hipGetDeviceProperties(properties, index))
        return properties


def _text(field: str | bytes) -> str:
    """Version 7 gives bytes."""
    text = field.decode(errors="replace") if isinstance(field, bytes) else field
    return text.partition("\0")[0].strip()


class HipDevice:
    """Opening one only reads its properties: a process that directs workers takes no queue."""

    backend = Backend.HIP

    def __init__(self, index: int) -> None:
        if not (count := device_count()):
            raise DeviceError(
                "The HIP runtime sees no AMD GPU. If there is one, check that you may open "
                "/dev/kfd and /dev/dri (the render and video groups) and that HIP_VISIBLE_DEVICES "
                "does not hide it. Otherwise use --device cpu."
            )
        if not 0 <= index < count:
            raise DeviceError(
                f"There is no hip:{index}: the runtime sees {counted(count, 'AMD GPU')}. "
                f"Use an index below {count}."
            )
        self.index, self.spec = index, f"hip:{index}"
        self._properties = properties = _read_properties(index)
        self.target = _text(properties.gcnArchName).partition(":")[0]
        name = _text(properties.name) or "AMD GPU"  # Empty where libdrm does not list the card.
        self.model = DeviceModel(name, self.target, int(properties.multiProcessorCount))
        known = [arch.name for arch in architectures().values() if arch.backend is Backend.HIP]
        if self.target not in known:
            raise UnsupportedGpuError(
                f"cktune has no kernels for {self.model}, only for {', '.join(known)}. "
                "Use --device cpu."
            )
        self.driver = "HIP " + ".".join(map(str, _runtime_version()))
        self.reported_cache_bytes = int(properties.l2CacheSize)
        self._code_with_dies: dict[str, CodeObject] = {}

    @functools.cached_property
    def dies(self) -> int:
        """Of this partition of the GPU. An older runtime does not say, but its size does."""
        with suppress(DeviceError, AttributeError):  # Early bindings lack the attribute too.
            attribute = hip.hipDeviceAttribute_t.hipDeviceAttributeNumberOfXccs
            if reported := _check(hip.hipDeviceGetAttribute(attribute, self.index)):
                return int(reported)
        return architectures()[self.target].dies_with(self.model.compute_units)

    @functools.cached_property
    def _launcher(self) -> GpuLauncher:
        return GpuLauncher(native().open_hip(_driver().library._handle, self.index))

    @contextmanager
    def activated(self) -> Iterator[None]:
        previous = _check(hip.hipGetDevice())
        _check(hip.hipSetDevice(self.index))
        try:
            yield
        finally:
            hip.hipSetDevice(previous)

    @_on_device
    def available_bytes(self) -> int:
        return int(_check(hip.hipMemGetInfo()))

    @_on_device
    def allocate(self, size: int) -> int:
        if size.bit_length() < 64:  # The binding cannot pass more.
            answer = hip.hipMalloc(size)
            if answer[0] != hip.hipError_t.hipErrorOutOfMemory:
                return int(_check(answer))
            hip.hipGetLastError()
        raise InputError(f"{self.spec} has no room for {size:,} more bytes.")

    @_on_device
    def free(self, address: int) -> None:
        """Finalizers call it, even during a capture, and have nobody to tell of a failure."""
        with suppress(DeviceError), _driver().relaxed_capture_mode():
            _check(hip.hipFree(address))

    @_on_device
    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        kind = hip.hipMemcpyKind.hipMemcpyHostToDevice
        _check(hip.hipMemcpyAsync(address, host_address, size, kind, stream))
        _check(hip.hipStreamSynchronize(stream))

    @_on_device
    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        kind = hip.hipMemcpyKind.hipMemcpyDeviceToHost
        _check(hip.hipMemcpyAsync(host_address, address, size, kind, stream))
        _check(hip.hipStreamSynchronize(stream))

    @_on_device
    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        kind = hip.hipMemcpyKind.hipMemcpyDeviceToDevice
        _check(hip.hipMemcpyAsync(to, source, size, kind, stream))

    @_on_device
    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        _check(hip.hipMemsetAsync(address, byte, size, stream))

    def bind(self, code: CodeObject, launch: Launch) -> BoundLaunch:
        if code.digest not in self._code_with_dies:
            self._code_with_dies[code.digest] = with_dies(code, self.dies)
        return self._launcher.bind(self._code_with_dies[code.digest], launch)

    @_on_device
    def create_stream(self) -> int:
        return int(_check(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking)))

    @_on_device
    def synchronize(self, stream: int) -> None:
        _check(hip.hipStreamSynchronize(stream))

    @_on_device
    def _create_event(self) -> Any:
        return _check(hip.hipEventCreate())

    @contextmanager
    def event(self) -> Iterator[Any]:
        event = self._create_event()
        try:
            yield event
        finally:
            hip.hipEventDestroy(event)

    @_on_device
    def record(self, event: Any, stream: int) -> None:
        _check(hip.hipEventRecord(event, stream))

    @_on_device
    def elapsed_ms(self, start: Any, stop: Any) -> float:
        _check(hip.hipEventSynchronize(stop))
        return float(_check(hip.hipEventElapsedTime(start, stop)))

    @_on_device
    def capture(self, stream: int, enqueue: Callable[[], None]) -> "_HipGraph":
        mode = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        _check(hip.hipStreamBeginCapture(stream, mode))
        try:
            enqueue()
        except BaseException:
            with suppress(DeviceError):  # The first error is the one that explains.
                hip.hipGraphDestroy(_check(hip.hipStreamEndCapture(stream)))
            raise
        graph = _check(hip.hipStreamEndCapture(stream))
        try:
            executable = _check(hip.hipGraphInstantiateWithFlags(graph, 0))
        finally:
            hip.hipGraphDestroy(graph)
        # The first replay would pay for the upload, but not every runtime implements it.
        with suppress(DeviceError):
            _check(hip.hipGraphUpload(executable, stream))
        return _HipGraph(self, executable)

    def capture_in_progress(self, stream: int) -> StreamCapture | None:
        # The default stream cannot be captured.
        if stream and self._launcher.is_capturing(stream):
            with self.activated():
                return StreamCapture.of(_driver(), stream)
        return None

    @_on_device
    def _call(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> None:
        _check(function(*arguments))

    def roofline(self, dtype: DataType) -> Roofline | None:
        arch, properties = architectures()[self.target], self._properties
        units = self.model.compute_units  # On RDNA, HIP counts workgroup processors.
        flops = arch.flops_per_clock.get(dtype, 0) * units * properties.clockRate * 1e3
        transfers = _TRANSFERS_PER_CLOCK.get(arch.name, 0) * properties.memoryClockRate * 1e3
        bandwidth = transfers * properties.memoryBusWidth / 8
        return Roofline(flops, bandwidth) if flops > 0 and bandwidth > 0 else None

    def clocks(self) -> Clocks | None:
        return None

    def bus_id(self) -> str:
        found = self._properties
        return f"{found.pciDomainID:04x}:{found.pciBusID:02x}:{found.pciDeviceID:02x}"


class _HipGraph:
    def __init__(self, device: HipDevice, executable: Any) -> None:
        self._device, self._executable = device, executable

    def launch(self, stream: int) -> None:
        self._device._call(hip.hipGraphLaunch, self._executable, stream)

    def destroy(self) -> None:
        hip.hipGraphExecDestroy(self._executable)
