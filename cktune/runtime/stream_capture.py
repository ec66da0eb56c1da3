"""A caller's graph capture in progress, on CUDA or HIP, whose functions differ only in name.

This calls the libraries themselves: hip-python cannot pass a capture mode in, and the signatures
of both vendors' bindings differ between their versions.
"""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Self

from cktune.errors import DeviceError

_ACTIVE = 1  # Of a capture's status.
_RELAXED = 2  # Of a thread's capture mode.
_NO_DESTRUCTOR_SYNC = 1  # The one flag that a user object must have.
_MOVE_REFERENCE = 1


@dataclass(frozen=True)
class Driver:
    library: ctypes.CDLL
    prefix: str
    """Of its functions' names: `cu` or `hip`."""

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.library, self.prefix + name)(*arguments):
            raise DeviceError(f"{self.prefix}{name} failed with error {status}.")

    @contextmanager
    def relaxed_capture_mode(self) -> Iterator[None]:
        """In any other mode, allocating or freeing device memory invalidates a capture."""
        mode = c_int(_RELAXED)
        self.call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self.call("ThreadExchangeStreamCaptureMode", byref(mode))


@dataclass(frozen=True)
class StreamCapture:
    id: int
    """No other capture of this process has it."""
    _graph: c_void_p
    _driver: Driver

    @classmethod
    def of(cls, driver: Driver, stream: int) -> Self | None:
        status, number, graph = c_int(), c_uint64(), c_void_p()
        answers = c_void_p(stream), byref(status), byref(number), byref(graph)
        if driver.prefix == "cu":
            driver.call("StreamGetCaptureInfo_v3", *answers, None, None, None)
        else:
            driver.call("StreamGetCaptureInfo_v2", *answers, None, None)
        return cls(number.value, graph, driver) if status.value == _ACTIVE else None

    def allowing_allocation(self) -> AbstractContextManager[None]:
        return self._driver.relaxed_capture_mode()

    def call_when_destroyed(self, function: Any, argument: int) -> None:
        """The driver calls the C function once the graph and all its executables are gone, and
        their last replay has finished. It does so on a thread of its own."""
        handle = c_void_p()
        self._driver.call(
            "UserObjectCreate", byref(handle), c_void_p(argument), function, 1, _NO_DESTRUCTOR_SYNC
        )
        self._driver.call("GraphRetainUserObject", self._graph, handle, 1, _MOVE_REFERENCE)
