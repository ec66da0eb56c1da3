"""Opening devices by name, and finding the best one."""

import ctypes
import importlib
import os
import re
import threading
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from cktune import host, rocm
from cktune.compile.compilers import EMULATED, NVIDIA_EXTRA
from cktune.errors import DeviceError, InputError, UnsupportedGpuError
from cktune.model.arch import Backend, architecture
from cktune.runtime.cpu import CpuDevice
from cktune.runtime.device import Device
from cktune.runtime.emulator import EmulatedDevice
from cktune.runtime.fork_safety import freed_in_child

# A GPU whose driver has made these is present, whether or not cktune can use it.
_DRIVER_FILES = {Backend.HIP: "/dev/kfd", Backend.CUDA: "/dev/nvidiactl"}
# WSL2 has this one file in their place, whoever made the GPU.
_WSL_DRIVER_FILE = "/dev/dxg"
_opening = freed_in_child(threading.RLock())
_gpu_process: int | None = None
"""The id of the process that first opened a GPU."""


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
    """Each supported GPU of the best kind here, or else the CPU."""
    if (best := open_device()).backend is Backend.CPU:
        return [best]
    return list(_supported_gpus(best.backend))


def device_for(arch_name: str) -> Device:
    """The first device of an architecture, or else the first of the same maker."""
    arch = architecture(arch_name)
    if arch.backend is Backend.CPU:
        return open_device(f"cpu:{arch.name}")
    matching = (gpu for gpu in _supported_gpus(arch.backend) if gpu.model.arch == arch.name)
    return next(matching, None) or next(_supported_gpus(arch.backend))


def resolve_arch(name: str | None) -> str:
    """An architecture's own name. None is the best device's, and `cpu` this processor's."""
    if name is None or name.lower() == "cpu":
        return open_device(name or "auto").model.arch
    return architecture(name).name


def inherits_gpu() -> bool:
    """Whether this process was forked from one that had opened a GPU."""
    return _gpu_process is not None and _gpu_process != os.getpid()


def check_usable(device: Device) -> None:
    """A fork leaves a GPU's driver without its threads, and perhaps with its locks held."""
    if inherits_gpu() and device.backend is not Backend.CPU:
        raise DeviceError(
            f"{device.spec} cannot be used in a process that was forked after a GPU was opened. "
            'Start the process with the "spawn" method.'
        )


def gpu_present(backend: Backend) -> bool:
    if Path(_DRIVER_FILES[backend]).exists():
        return True
    return Path(_WSL_DRIVER_FILE).exists() and _has_runtime(backend)


def gpu_count(backend: Backend) -> int:
    """Supported or not. Raises ImportError without the bindings."""
    return int(importlib.import_module(f"cktune.runtime.{backend}").device_count())


def _has_runtime(backend: Backend) -> bool:
    if backend is Backend.HIP:
        return rocm.library_path(rocm.RUNTIME) is not None
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _supported_gpus(backend: Backend) -> Iterator[Device]:
    """Skips a GPU such as a processor's built-in one. Raises DeviceError if none is left."""
    refusals = []
    index = 0
    while index == 0 or index < gpu_count(backend):
        try:
            yield open_device(f"{backend}:{index}")
        except UnsupportedGpuError as refusal:
            refusals.append(refusal)
        index += 1
    if len(refusals) == index:
        raise refusals[0]


@cache
def _open_cpu(arch_name: str) -> Device:
    return CpuDevice(arch_name)


@cache
def _open_emulator(arch_name: str) -> Device:
    return EmulatedDevice(arch_name)


@cache
def _open_gpu(backend: Backend, index: int) -> Device:
    device = _new_gpu(backend, index)
    global _gpu_process
    _gpu_process = _gpu_process or os.getpid()
    return device


def _new_gpu(backend: Backend, index: int) -> Device:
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
            return next(_supported_gpus(backend))
        except DeviceError as error:
            warnings.warn(f"Passing over the {backend} GPU. {error}", stacklevel=1)
    return open_device("cpu")
