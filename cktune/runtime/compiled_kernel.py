"""Running a written kernel on any device, with the caller's own arrays and tensors."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from cktune.errors import InputError
from cktune.model.types import DataType
from cktune.runtime.buffers import GpuBuffer, GpuTimer, as_device
from cktune.runtime.device import Device
from cktune.runtime.discovery import check_usable
from cktune.runtime.dlpack import View
from cktune.runtime.executable import Executable
from cktune.runtime.launcher import compiled_with_launcher
from cktune.runtime.operands import Operand, Stream, stream_handle
from cktune.runtime.views import check_device, view_of
from cktune.wording import counted
from cktune.writer import WrittenKernel
from cktune.writer.arguments import StorageArgument
from cktune.writer.tensors import positive


class _Memory(NamedTuple):
    tensor: StorageArgument
    address: int
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.address + math.prod(self.shape) * self.tensor.dtype.size


class CompiledKernel:
    """A written kernel, ready on one device. It takes its tensors in order of id."""

    def __init__(self, kernel: WrittenKernel, device: str | Device = "auto") -> None:
        self._kernel, self._device = kernel, as_device(device)
        self._code = compiled_with_launcher(kernel.source(self._device.target))
        self._executable_for = lru_cache(64)(self._bind)

    def launch(self, *tensors: Operand, stream: Stream = None) -> None:
        """Returns without waiting. A buffer for a dynamic tensor comes as `(buffer, shape)`."""
        handle = stream_handle(stream, self._device, tensors)
        executable, addresses = self._prepare(tensors, handle)
        executable(addresses, handle)

    def run(self, *tensors: Operand, stream: Stream = None) -> float:
        """Waits, and returns the milliseconds that the kernel took."""
        handle, timer = stream_handle(stream, self._device, tensors), GpuTimer(self._device)
        executable, addresses = self._prepare(tensors, handle)
        timer.start(handle)
        executable(addresses, handle)
        timer.stop()
        return timer.elapsed_ms()

    def _bind(self, shapes: tuple[tuple[int, ...], ...]) -> Executable:
        plan = self._kernel.plan(self._device.target, shapes)
        return Executable.of_plan(self._device, self._code, plan)

    def _prepare(self, operands: Sequence[Operand], stream: int) -> tuple[Executable, list[int]]:
        check_usable(self._device)
        tensors = self._kernel.tensors
        if len(operands) != len(tensors):
            names = ", ".join(tensor.tensor for tensor in tensors)
            raise InputError(
                f"{self._kernel.name} takes {names}, not {counted(len(operands), 'tensor')}."
            )
        found = [self._locate(*pair, stream) for pair in zip(tensors, operands, strict=True)]
        executable = self._executable_for(tuple(memory.shape for memory in found))
        for a, b in combinations(found, 2):
            if (a.tensor.written or b.tensor.written) and a.address < b.end and b.address < a.end:
                raise InputError(
                    f"{a.tensor.tensor} overlaps {b.tensor.tensor}, and the kernel writes to it."
                )
        return executable, [memory.address for memory in found]

    def _locate(self, tensor: StorageArgument, operand: Operand, stream: int) -> _Memory:
        name, wanted = tensor.tensor, DataType(tensor.dtype.value).array_name
        view = view_of(operand, name, tensor.written, self._device, stream)
        if view is None:
            view = _view_of_memory(tensor, operand, self._device.spec, wanted)
        check_device(name, view.device, self._device)
        if view.dtype != wanted:
            raise InputError(f"{name} is {view.dtype}, not {wanted}.")
        packed = (math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape)))
        axes = zip(view.shape, view.strides or (), packed, strict=False)
        if any(size > 1 and stride != tight for size, stride, tight in axes):
            raise InputError(f"{name} is not contiguous in C order. Copy it first.")
        if view.address <= 0 or view.address % tensor.alignment:
            raise InputError(
                f"{name}'s address {view.address:#x} is null, or not a multiple of "
                f"{tensor.alignment}. Copy it, or write the kernel for a smaller alignment."
            )
        return _Memory(tensor, view.address, view.shape)


def _view_of_memory(tensor: StorageArgument, operand: Operand, device: str, dtype: str) -> View:
    """`device` and `dtype` stand in for what a raw address or a buffer does not say."""
    name = tensor.tensor
    match operand:
        case (GpuBuffer() | int() as memory, [*sizes]):
            shape = tuple(positive(size, f"A size of {name}") for size in sizes)
        case GpuBuffer() | int() if tensor.fixed_shape:
            memory, shape = operand, tensor.fixed_shape
        case GpuBuffer() | int():
            raise InputError(f"{name} is dynamic, so it must come as (buffer, shape).")
        case _:
            raise InputError(
                f"{name} is a {type(operand).__name__}, not a tensor, array, GpuBuffer or address."
            )
    if isinstance(memory, int):
        return View(memory, device, dtype, shape, None)
    if memory.nbytes < (needed := math.prod(shape) * tensor.dtype.size):
        raise InputError(f"{name} has {memory.nbytes:,} bytes, and needs {needed:,}.")
    return View(memory.address, memory.device, dtype, shape, None)
