"""What every device provides. Addresses, streams and events are plain handles."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from cktune.model.arch import Backend, Clocks, DeviceModel, Roofline
from cktune.model.plan import Launch
from cktune.model.source import CodeObject
from cktune.model.types import DataType
from cktune.runtime.stream_capture import StreamCapture

BoundLaunch = Callable[[Sequence[int], int], None]
"""Enqueues one kernel, given the address in each slot and a stream. It may not be thread-safe."""


class Graph(Protocol):
    def launch(self, stream: int) -> None: ...

    def destroy(self) -> None: ...


class Device(Protocol):
    backend: Backend
    index: int
    spec: str
    """The name that `--device` takes."""
    model: DeviceModel
    target: str
    """What its code is compiled for: the architecture, or `emu:ARCH`."""
    driver: str
    reported_cache_bytes: int

    def activated(self) -> AbstractContextManager[Any]:
        """Makes it the thread's current device, for a library that asks the runtime which is."""

    def available_bytes(self) -> int: ...

    def allocate(self, size: int) -> int:
        """At least 256-byte aligned. Raises InputError when the memory is not there."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        """Ordered on the stream, and finished on return."""

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        """Ordered on the stream, and finished on return."""

    def copy(self, to: int, source: int, size: int, stream: int) -> None: ...

    def fill(self, address: int, byte: int, size: int, stream: int) -> None: ...

    def bind(self, code: CodeObject, launch: Launch) -> BoundLaunch:
        """Loads the code if need be, and does all the work that does not depend on addresses."""

    def create_stream(self) -> int: ...

    def synchronize(self, stream: int) -> None: ...

    def event(self) -> AbstractContextManager[Any]: ...

    def record(self, event: Any, stream: int) -> None: ...

    def elapsed_ms(self, start: Any, stop: Any) -> float:
        """Waits for `stop`."""

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Graph:
        """What `enqueue` puts on the stream, as a graph ready to replay."""

    def capture_in_progress(self, stream: int) -> StreamCapture | None:
        """The capture that is recording the stream's launches, if any is."""

    def roofline(self, dtype: DataType) -> Roofline | None: ...

    def clocks(self) -> Clocks | None: ...

    def bus_id(self) -> str | None:
        """Which card it is, however they are numbered. A card's partitions share it."""
