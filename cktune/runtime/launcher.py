"""The native launcher (native/launch/), which bundles use too. It is compiled at first use."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

from cktune import host
from cktune.compile import cache
from cktune.errors import CktuneError, CompileError, DeviceError
from cktune.model.plan import Argument, Group, Launch, Pointer, Scalar, TensorMap
from cktune.model.source import CodeObject, Source, prelude
from cktune.runtime.device import BoundLaunch
from cktune.runtime.fork_safety import freed_in_child

_POINTER_BYTES = 8
TENSOR_MAP_BYTES = 128  # Also its alignment.

_loading = freed_in_child(threading.Lock())


class _MemberKind(IntEnum):
    """Numbered as in native/launch/python/plans.h."""

    SCALAR = 0
    POINTER = 1
    TENSOR_MAP = 2


@functools.cache
def launcher_source() -> Source:
    return Source(prelude("launch/python/module.cpp"), host.best_architecture().name)


def check_compiled(outcome: CodeObject | CompileError) -> None:
    """For a caller that has had `launcher_source()` compiled beside its kernels."""
    if isinstance(outcome, CompileError):
        raise _not_compiled(outcome)


def _not_compiled(error: CompileError) -> DeviceError:
    return DeviceError(
        f"The C++ compiler cannot compile cktune's launcher: {error}. "
        "Install g++ 12 or clang++ 15 or later (apt install g++), or set CXX."
    )


def native() -> SimpleNamespace:
    """The functions of native/launch/python/module.cpp."""
    with _loading:
        return _load()


@functools.cache
def _load() -> SimpleNamespace:
    try:
        library = cache.load_library(cache.compiled(launcher_source()))
    except DeviceError as error:
        raise DeviceError(f"cktune compiles its launcher at first use. {error}") from None
    except CompileError as error:
        raise _not_compiled(error) from None
    functions = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("cktune_launcher", library))
    return SimpleNamespace(**functions(DeviceError))


def compiled_with_launcher(source: Source) -> CodeObject:
    """Compiles a kernel that is about to run. The launcher is compiled meanwhile, if need be."""
    if _load.cache_info().currsize:
        return cache.compiled(source)

    def load() -> None:
        with suppress(CktuneError):  # Binding the kernel raises it again.
            native()

    helper = threading.Thread(target=load)
    helper.start()
    try:
        return cache.compiled(source)
    finally:
        helper.join()


@functools.cache
def read_tensors_of(torch: Any) -> None:
    """Lets the launcher read PyTorch's tensors itself, which PyTorch allows from 2.11 on."""
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        native().use_torch(torch)


class Launcher:
    """Binds launches on one device. Safe to share between threads."""

    def __init__(self, device: int) -> None:
        """`device` is what `open_cpu`, `open_cuda` or `open_hip` of `native()` returned."""
        self._native, self._device = native(), device
        self._binding = freed_in_child(threading.RLock())

    def bind_in(self, module: int, entry: str, launch: Launch) -> BoundLaunch:
        arguments = list(map(_members, launch.arguments))
        with self._binding:
            bound: BoundLaunch = self._native.bind(
                self._device, module, launch, entry.encode(), arguments
            )
        return bound


class GpuLauncher(Launcher):
    def __init__(self, device: int) -> None:
        super().__init__(device)
        self._modules: dict[str, int] = {}
        self.is_capturing: Callable[[int], bool] = functools.partial(
            self._native.is_capturing, device
        )

    def bind(self, code: CodeObject, launch: Launch) -> BoundLaunch:
        with self._binding:
            if code.digest not in self._modules:
                self._modules[code.digest] = self._native.load(self._device, code.binary)
        return self.bind_in(self._modules[code.digest], code.symbol or launch.entry, launch)


def _members(argument: Argument) -> list[tuple[_MemberKind, int, Any]]:
    members = argument.members if isinstance(argument, Group) else (argument,)
    return list(map(_member, members))


def _member(member: Scalar | Pointer | TensorMap) -> tuple[_MemberKind, int, Any]:
    """Its kind, its size, and its value."""
    if isinstance(member, Scalar):
        packed = struct.pack(member.format, member.value)
        return _MemberKind.SCALAR, len(packed), packed
    if isinstance(member, Pointer):
        return _MemberKind.POINTER, _POINTER_BYTES, member
    return _MemberKind.TENSOR_MAP, TENSOR_MAP_BYTES, member
