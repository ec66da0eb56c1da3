"""The CPU as a device. A launch runs its blocks on a thread pool and returns when they end."""

import contextlib
import ctypes
import mmap
import platform
import time
import timeit
from collections.abc import Callable
from functools import cached_property
from typing import Any

from cktune import host
from cktune.compile import cache
from cktune.errors import DeviceError, InputError
from cktune.model.arch import Backend, Clocks, DeviceModel, Roofline, architecture
from cktune.model.plan import Launch, Pointer, int64
from cktune.model.source import CodeObject, Source
from cktune.model.types import DataType
from cktune.runtime.device import BoundLaunch
from cktune.runtime.launcher import Launcher, native
from cktune.runtime.stream_capture import StreamCapture


class CpuDevice:
    backend = Backend.CPU
    index = 0

    def __init__(self, arch_name: str | None = None) -> None:
        best = host.best_architecture()
        self._arch = architecture(arch_name) if arch_name else best
        if not host.runs(self._arch):
            raise DeviceError(f"This processor cannot run {self._arch.name} code. Use cpu.")
        self.spec = "cpu" if self._arch is best else f"cpu:{self._arch.name}"
        self.model = DeviceModel(host.name(), self._arch.name, host.threads())
        self.target = self._arch.name
        self.driver = f"{platform.system()} {platform.release()}"
        self.reported_cache_bytes = host.cache_bytes()
        self._mappings: dict[int, mmap.mmap] = {}
        self._libraries: dict[str, ctypes.CDLL] = {}

    def activated(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def available_bytes(self) -> int:
        return host.available_bytes()

    def allocate(self, size: int) -> int:
        try:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise InputError(f"{self.spec} has no room for {size:,} more bytes.") from None
        if hasattr(mmap, "MADV_HUGEPAGE"):  # As NumPy does for its own large arrays.
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._mappings[address] = mapping
        return address

    def free(self, address: int) -> None:
        self._mappings.pop(address).close()

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(to, source, size)

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        ctypes.memmove(address, host_address, size)

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        ctypes.memmove(host_address, address, size)

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        ctypes.memset(address, byte, size)

    def _load(self, code: CodeObject) -> ctypes.CDLL:
        if code.digest not in self._libraries:
            self._libraries[code.digest] = cache.load_library(code)
        return self._libraries[code.digest]

    @cached_property
    def _launcher(self) -> Launcher:
        pool = self._load(cache.compiled(Source.assemble("host/pool.cpp", self._arch.name)))
        return Launcher(native().open_cpu(pool._handle, self.model.compute_units))

    def bind(self, code: CodeObject, launch: Launch) -> BoundLaunch:
        return self._launcher.bind_in(self._load(code)._handle, launch.entry, launch)

    def create_stream(self) -> int:
        return 0

    def synchronize(self, stream: int) -> None:
        """Nothing is ever pending."""

    def event(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(ctypes.c_int64())

    def record(self, event: Any, stream: int) -> None:
        event.value = time.perf_counter_ns()

    def elapsed_ms(self, start: Any, stop: Any) -> float:
        return float(stop.value - start.value) / 1e6

    def capture(self, stream: int, enqueue: Callable[[], None]) -> "_Replay":
        return _Replay(enqueue)

    def capture_in_progress(self, stream: int) -> StreamCapture | None:
        return None

    def roofline(self, dtype: DataType) -> Roofline | None:
        """Every type is multiplied in fp32."""
        return self._ceilings

    @cached_property
    def _ceilings(self) -> Roofline:
        """Measured, since no table of processors would be complete or stay true."""
        lanes, chains, steps = self._arch.vector_bytes // 4, 12, 1 << 20
        constants = {"kLanes": lanes, "kChains": chains}
        code = cache.compiled(Source.assemble("host/ceilings.cpp", self._arch.name, constants))
        threads, size = self.model.compute_units, 3 * self.reported_cache_bytes
        address = self.allocate(size)
        self.fill(address, 1, size, 0)

        def shortest_seconds(entry: str, amount: int) -> float:
            call = self.bind(code, Launch(entry, threads, 1, (Pointer(0), int64(amount))))
            return min(timeit.repeat(lambda: call([address], 0), number=1, repeat=8))

        flops = 2 * lanes * chains * steps * threads / shortest_seconds("multiply_add", steps)
        bandwidth = size / shortest_seconds("read_memory", size)
        self.free(address)
        return Roofline(flops, bandwidth)

    def clocks(self) -> Clocks | None:
        return None

    def bus_id(self) -> str | None:
        return None


class _Replay:
    def __init__(self, enqueue: Callable[[], None]) -> None:
        self._enqueue = enqueue

    def launch(self, stream: int) -> None:
        self._enqueue()

    def destroy(self) -> None:
        """It holds nothing."""
