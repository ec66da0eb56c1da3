"""Scratch memory for kernels, such that no two launches that may run together share any."""

import ctypes
import threading
from collections.abc import Hashable
from functools import cache

from cktune.model.plan import round_up
from cktune.runtime.buffers import GpuBuffer
from cktune.runtime.device import Device
from cktune.runtime.fork_safety import freed_in_child
from cktune.runtime.stream_capture import StreamCapture

_PER_THREAD_STREAM = 2
"""cudaStreamPerThread and hipStreamPerThread: one handle, for another stream in each thread."""
_SEMAPHORE_BYTES = 64  # A sem_t takes 32.


def stream_owner(stream: int) -> int | threading.Thread:
    """A key that is equal only for launches that run in turn."""
    return threading.current_thread() if stream == _PER_THREAD_STREAM else stream


class Workspaces:
    """One for each stream, since a stream runs its kernels in turn.

    A graph can be replayed on any stream, so a captured launch gets one that belongs to its graph.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        # An outgrown buffer is kept: a launch that is still queued may hold its address.
        self._buffers: dict[int | threading.Thread, list[GpuBuffer]] = {}
        self.in_use = freed_in_child(threading.RLock())

    def reserve(self, size: int, stream: int) -> int:
        """The address of at least `size` bytes, for the next launch on the stream."""
        owner = stream_owner(stream)
        if capture := self._device.capture_in_progress(stream):
            # Another dispatcher has another lock, so its launches may come between our passes.
            return _reserve_for_graph(self._device, capture, (id(self), owner), size)
        with self.in_use:
            buffers = self._buffers.setdefault(owner, [])
            if not buffers or buffers[-1].nbytes < size:
                buffers.append(GpuBuffer(1 << (size - 1).bit_length(), self._device))
            return buffers[-1].address


class _GraphWorkspace:
    """Memory that is lent to one graph at a time, and is never freed.

    The driver reports a graph's end from a thread of its own, at times even while Python exits.
    Python code is not safe there, so the driver posts a POSIX semaphore, which `reclaim` polls.
    """

    def __init__(self, device: Device, size: int) -> None:
        # Few distinct sizes make reuse likely. Four to each doubling waste at most a quarter.
        self.size = round_up(size, 1 << max(size.bit_length() - 3, 0))
        self.address = device.allocate(self.size)
        self.borrower: Hashable = None
        self._returned: int = _libc().malloc(_SEMAPHORE_BYTES)
        _libc().sem_init(ctypes.c_void_p(self._returned), 0, 0)

    def lend(self, capture: StreamCapture, borrower: Hashable) -> None:
        capture.call_when_destroyed(_libc().sem_post, self._returned)
        self.borrower = borrower

    def reclaim(self) -> bool:
        """Whether no graph holds it."""
        if _libc().sem_trywait(ctypes.c_void_p(self._returned)) == 0:
            self.borrower = None
        return self.borrower is None


# They belong to the process, since a graph may outlive the dispatcher that it was captured from.
_graph_workspaces: dict[Device, list[_GraphWorkspace]] = {}
_lending = freed_in_child(threading.Lock())


def _reserve_for_graph(device: Device, capture: StreamCapture, branch: Hashable, size: int) -> int:
    """The launches of one `branch` of a graph run in turn, and so share a workspace."""
    borrower = capture.id, branch
    with _lending:
        pool = _graph_workspaces.setdefault(device, [])
        large_enough = sorted((w for w in pool if w.size >= size), key=lambda w: w.size)
        if held := next((w for w in large_enough if w.borrower == borrower), None):
            return held.address
        workspace = next((w for w in large_enough if w.reclaim()), None)
        if workspace is None:
            with capture.allowing_allocation():
                workspace = _GraphWorkspace(device, size)
            pool.append(workspace)
        workspace.lend(capture, borrower)
        return workspace.address


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.malloc.argtypes, library.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    return library
