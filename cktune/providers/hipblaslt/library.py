"""Loading hipBLASLt, and its handles. Importing this needs hip-python's `libraries` extra."""

import ctypes
import os
import threading
from collections.abc import Hashable
from typing import Any

from hip import hipblaslt

from cktune import rocm
from cktune.errors import DeviceError
from cktune.providers.hipblaslt.ids import Build
from cktune.runtime.device import Device
from cktune.runtime.fork_safety import freed_in_child
from cktune.runtime.workspaces import stream_owner

_REVISION_BYTES = 256  # The call takes no size. The library's own callers give it 128.


def checked(function: Any, *arguments: Any) -> Any:
    """Every binding returns a status, then its result if it has one."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


class Library:
    """hipBLASLt on one device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.handle = self._new_handle()
        """For questions, which launch nothing."""
        rocm.check_one_runtime()
        self._stream_handles: dict[Hashable, Any] = {}
        self._creating = freed_in_child(threading.Lock())

    def build(self) -> Build:
        revision = ctypes.create_string_buffer(_REVISION_BYTES)
        checked(hipblaslt.hipblasLtGetGitRevision, self.handle, revision)
        version = checked(hipblaslt.hipblasLtGetVersion, self.handle)
        kernel_folder = os.environ.get("HIPBLASLT_TENSILE_LIBPATH", "")
        return Build(str(version), revision.value.decode(errors="replace"), kernel_folder)

    def handle_for(self, stream: int) -> Any:
        """A handle holds the flags that Stream-K's workgroups spin on, so kernels of two streams
        that shared one could deadlock."""
        owner = stream_owner(stream)
        if owner not in self._stream_handles:
            # Creating a handle allocates, and the library ends the process if a capture forbids it.
            if self.device.capture_in_progress(stream):
                return self.handle
            with self._creating:
                if owner not in self._stream_handles:
                    self._stream_handles[owner] = self._new_handle()
        return self._stream_handles[owner]

    def _new_handle(self) -> Any:
        with self.device.activated():
            return checked(hipblaslt.hipblasLtCreate)


_loaded: dict[Device, Library | str] = {}
_loading = freed_in_child(threading.Lock())


def load(device: Device) -> Library | str:
    """The library, or else why it cannot be used and what to do."""
    with _loading:
        if device not in _loaded:
            _loaded[device] = _start(device)
        return _loaded[device]


def _start(device: Device) -> Library | str:
    rocm.redirect_bindings()
    try:
        return Library(device)
    except DeviceError as error:
        return f"hipBLASLt does not start on {device.spec}: {error}"
    except (RuntimeError, OSError):
        return (
            "Install ROCm's hipblaslt package, which among AMD's pip packages is in "
            "rocm[libraries]. If ROCm is in an unusual folder, set ROCM_PATH to it."
        )
