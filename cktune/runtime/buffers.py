"""Device memory and device timers that clean up after themselves."""

import weakref
from contextlib import ExitStack
from typing import Any, Self, cast

import numpy as np
import numpy.typing as npt

from cktune.errors import InputError
from cktune.model.arch import Architecture
from cktune.model.types import DataType
from cktune.runtime.device import Device
from cktune.runtime.discovery import check_usable, open_device


def as_device(device: str | Device) -> Device:
    """PyTorch's device objects pass too, by their names."""
    opened = cast(Device, device) if hasattr(device, "bind") else open_device(str(device))
    check_usable(opened)
    return opened


def numpy_type(dtype: DataType, arch: Architecture | None = None) -> np.dtype[Any]:
    """With an architecture, the 8-bit floats are in its encoding."""
    if hasattr(np, dtype.array_name):
        return np.dtype(dtype.array_name)
    import ml_dtypes  # Version 0.7 takes a second to load, which every worker would pay.

    scalar: type[np.generic] = getattr(
        ml_dtypes, arch.array_name(dtype) if arch else dtype.array_name
    )
    return np.dtype(scalar)


class GpuBuffer:
    """`nbytes` of a device's memory, freed by `close`, by a `with` block, or when collected."""

    def __init__(self, nbytes: int, device: str | Device = "auto") -> None:
        if nbytes <= 0:
            raise InputError(f"A buffer's size must be positive, not {nbytes}.")
        self.nbytes = nbytes
        self._device = as_device(device)
        self._address = self._device.allocate(nbytes)
        self._free = weakref.finalize(self, self._device.free, self._address)
        self._free.atexit = False

    @classmethod
    def from_host(cls, array: npt.ArrayLike, device: str | Device = "auto") -> Self:
        """A buffer that holds a copy of the array, in C order."""
        buffer = cls(np.asarray(array).nbytes, device)
        buffer.copy_from_host(array)
        return buffer

    @property
    def device(self) -> str:
        return self._device.spec

    @property
    def address(self) -> int:
        if not self._free.alive:
            raise InputError("The buffer is closed.")
        return self._address

    def copy_from_host(self, array: npt.ArrayLike, stream: int = 0) -> None:
        """Copies the array, in C order, to the start of the buffer."""
        source = self._fitting(np.ascontiguousarray(array))
        self._device.upload(self.address, source.ctypes.data, source.nbytes, stream)

    def copy_to_host(self, out: npt.NDArray[Any], stream: int = 0) -> npt.NDArray[Any]:
        """Fills a C-contiguous array from the start of the buffer, and returns it."""
        if not (out.flags.c_contiguous and out.flags.writeable):
            raise InputError("copy_to_host needs a writable, C-contiguous array.")
        self._device.download(self._fitting(out).ctypes.data, self.address, out.nbytes, stream)
        return out

    def zero(self, stream: int = 0) -> None:
        self._device.fill(self.address, 0, self.nbytes, stream)
        self._device.synchronize(stream)

    def close(self) -> None:
        self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fitting(self, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        if array.dtype.hasobject:
            raise InputError("An array of Python objects cannot be copied to or from a device.")
        if array.nbytes > self.nbytes:
            raise InputError(f"The array has {array.nbytes:,} bytes, the buffer {self.nbytes:,}.")
        return array


class GpuTimer:
    """The time that a device takes between two points of a stream."""

    def __init__(self, device: str | Device = "auto") -> None:
        self._device = as_device(device)
        events = ExitStack()
        self._start = events.enter_context(self._device.event())
        self._stop = events.enter_context(self._device.event())
        weakref.finalize(self, events.close).atexit = False
        self._stream: int | None = None
        self._stopped = False

    def start(self, stream: int = 0) -> None:
        self._stream, self._stopped = stream, False
        self._device.record(self._start, stream)

    def stop(self) -> None:
        if self._stream is None:
            raise InputError("Call start() before stop().")
        self._device.record(self._stop, self._stream)
        self._stopped = True

    def elapsed_ms(self) -> float:
        """Waits for the device to reach `stop`."""
        if not self._stopped:
            raise InputError("Call start() and stop() before elapsed_ms().")
        return self._device.elapsed_ms(self._start, self._stop)
