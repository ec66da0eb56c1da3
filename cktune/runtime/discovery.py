"""Opening devices by name, and finding the best one."""

import importlib
import re
import threading
import warnings
from functools import cache
from pathlib import Path

from cktune.errors import DeviceError, InputError
from cktune.model.arch import Backend, architecture
from cktune.runtime import host
from cktune.runtime.compilers import EMULATED, NVIDIA_EXTRA
from cktune.runtime.cpu import CpuDevice
from cktune.runtime.device import Device
from cktune.runtime.emulator import EmulatedDevice

# A GPU whose driver has made these is present, whether or not cktune can use it.
_DRIVER_FILES = {Backend.HIP: "/dev/kfd", Backend.CUDA: "/dev/nvidiactl"}
_opening = threading.RLock()


def open_device(spec: str = "auto") -> Device:
    """`auto`, `cpu`, `cpu:ARCH`, `cuda:N`, `hip:N` or `emu:ARCH`. Each is opened only once."""
    name = str(spec).strip().lower()
    with _opening:
        if name == "auto":
            return _best_device()
        if gpu := re.fullmatch(r"(cuda|hip)(?::(\d+))?", name):
            return _open_gpu(Backend(gpu[1]), int(gpu[2] or 0))
        if cpu := re.fullmatch(r"cpu(?::(\w+))?", name):
            return _open_cpu(cpu[1] or host.best_architecture().name)
        if name.startswith(EMULATED):
            return _open_emulator(name.removeprefix(EMULATED))
    raise InputError(
        f"Unknown device {spec!r}. Use auto, hip:N, cuda:N, cpu, cpu:ARCH or emu:ARCH."
    )


def every_device() -> list[Device]:
    """Each GPU of the best kind here, or else the CPU."""
    if (best := open_device()).backend is Backend.CPU:
        return [best]
    count = importlib.import_module(type(best).__module__).device_count()
    return [open_device(f"{best.backend}:{index}") for index in range(count)]


def device_for(arch_name: str) -> Device:
    """The first device that could run code for an architecture."""
    arch = architecture(arch_name)
    return open_device(f"cpu:{arch.name}" if arch.backend is Backend.CPU else arch.backend)


def resolve_arch(name: str | None) -> str:
    """An architecture's own name. None is the best device's, and `cpu` this processor's."""
    if name is None or name.lower() == "cpu":
        return open_device(name or "auto").model.arch
    return architecture(name).name


def gpu_present(backend: Backend) -> bool:
    return Path(_DRIVER_FILES[backend]).exists()


@cache
def _open_cpu(arch_name: str) -> Device:
    return CpuDevice(arch_name)


@cache
def _open_emulator(arch_name: str) -> Device:
    return EmulatedDevice(arch_name)


@cache
def _open_gpu(backend: Backend, index: int) -> Device:
    if backend is Backend.HIP:
        try:
            from cktune.runtime.hip import HipDevice
        except ImportError:
            raise DeviceError(
                "hip-python is missing. On x86-64 Linux, run pip install hip-python."
            ) from None
        return HipDevice(index)
    try:
        from cktune.runtime.cuda import CudaDevice
    except ImportError:
        raise DeviceError(f"cuda-bindings is missing. {NVIDIA_EXTRA}") from None
    return CudaDevice(index)


@cache
def _best_device() -> Device:
    for backend in filter(gpu_present, _DRIVER_FILES):
        try:
            return _open_gpu(backend, 0)
        except DeviceError as error:
            warnings.warn(f"Passing over the {backend} GPU. {error}", stacklevel=1)
    return open_device("cpu")
