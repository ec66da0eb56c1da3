"""From whatever the caller passes as operands to addresses that are safe to use."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from cktune.errors import InputError
from cktune.model.arch import Backend, architecture
from cktune.model.matrix import Matrix, Tensor, dense
from cktune.model.operands import OperandSpec
from cktune.model.problems import AnyProblem
from cktune.runtime import layouts
from cktune.runtime.buffers import GpuBuffer
from cktune.runtime.device import Device
from cktune.runtime.discovery import check_usable
from cktune.runtime.dlpack import View
from cktune.runtime.views import check_device, is_torch_tensor, view_of

Operand = Any
"""A GpuBuffer, a raw address, a PyTorch tensor, a NumPy array, or a DLPack producer."""
Stream = Any
"""A raw stream handle or a PyTorch stream. None is the operands' current stream."""

_CPU = Backend.CPU  # Every launch asks, and looking up a member of an enum is slow.


def stream_handle(stream: Stream, device: Device, operands: Iterable[Operand] | None = None) -> int:
    """With no operands to go by, the current stream is PyTorch's if PyTorch is in use."""
    if device.backend is _CPU:
        return 0
    if stream is None:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return 0
        for operand in operands or ():
            if isinstance(operand, torch.Tensor):
                break
        else:
            if operands:
                return 0
        # torch.cuda.current_stream() builds an object, which costs a third of a launch.
        return int(torch._C._cuda_getCurrentRawStream(device.index))
    handle = getattr(stream, "cuda_stream", stream)
    if not isinstance(handle, int):
        raise InputError(f"A stream is a PyTorch stream or an integer handle, not {stream!r}.")
    return handle


class OperandReader:
    """Checks operands against one problem. Nothing is copied."""

    def __init__(self, problem: AnyProblem, device: Device) -> None:
        check_usable(device)
        self._problem, result = problem, problem.result
        self._checkers = [
            _OperandChecker(problem, place, spec, device)
            for place, spec in enumerate(problem.operands)
        ]
        self._result = next(each for each in self._checkers if each.slot == result.slot)
        self._inputs = [each for each in self._checkers if each is not self._result]
        self._nulls = [0] * problem.slot_count

    def expect_alignment(self, alignment: int) -> None:
        """Sets what `read` holds the vectorised operands' addresses to, in bytes."""
        for checker, spec in zip(self._checkers, self._problem.operands, strict=True):
            checker.alignment = max(checker.element_bytes, alignment if spec.vectorised else 1)

    def read(self, operands: Sequence[Operand], stream: int) -> tuple[list[int], bool]:
        """The addresses by slot, with a null workspace, and whether they are aligned as expected.

        `operands` are in the order of the problem's.
        """
        addresses, is_aligned = self._nulls.copy(), True
        try:
            for checker in self._checkers:
                # Every launch comes here, so the usual case makes no further Python call.
                operand = operands[checker.place]
                kind, dtype, shape, strides, device = checker.last_tensor
                if (
                    type(operand) is kind
                    and operand.dtype is dtype
                    and operand.shape == shape
                    and operand.stride() == strides
                    and operand.device == device
                    and not operand.is_neg()
                ):
                    address = operand.data_ptr()
                else:
                    address = checker.inspect(operand, stream)
                if address <= 0 or address % checker.alignment:
                    checker.check_address(address)
                    is_aligned = False
                addresses[checker.slot] = address
        except InputError as error:
            raise InputError(f"The operands do not fit {self._problem}: {error}") from None
        result = self._result
        start = addresses[result.slot]
        end = start + result.span
        for checker in self._inputs:
            address = addresses[checker.slot]
            if address < end and start < address + checker.span:
                self._refuse_overlap(checker.matrix, start - address)
        return addresses, is_aligned

    def _refuse_overlap(self, source: Matrix, distance: int) -> None:
        """Column slices of one wider matrix interleave without sharing an element."""
        output = self._result.matrix
        pitch = source.bytes_of(source.ld)
        gap = range(source.bytes_of(source.inner), pitch - output.bytes_of(output.inner) + 1)
        if pitch != output.bytes_of(output.ld) or distance % pitch not in gap:
            raise InputError(
                f"{output.name} overlaps {source.name}. Give {self._problem} an output of its own."
            )


class _OperandChecker:
    """Checks whatever is passed as one operand."""

    def __init__(self, problem: AnyProblem, place: int, spec: OperandSpec, device: Device) -> None:
        matrix = self.matrix = spec.tensor
        self.place, self.slot, self.span = place, int(spec.slot), matrix.span_bytes
        self.element_bytes = self.alignment = matrix.bytes_of(1)
        self.last_tensor: tuple[Any, Any, Any, Any, Any] = (None, None, None, None, None)
        """The traits of the last PyTorch tensor that passed. Its like need no second look."""
        self._device, self._written = device, spec.role.is_written
        self._broadcasts_to = problem.result.tensor if spec.broadcasts else None
        self._declared_transposed = matrix.name in problem.transposed
        self._type_name = architecture(device.model.arch).array_name(matrix.dtype)

    def check_address(self, address: int) -> None:
        if address <= 0 or address % self.element_bytes:
            raise InputError(f"{self.matrix.name}'s address {address:#x} is null or misaligned.")

    def inspect(self, operand: Operand, stream: int) -> int:
        """Its address, if it fits."""
        name = self.matrix.name
        if isinstance(operand, int):
            return operand
        if isinstance(operand, GpuBuffer):
            check_device(name, operand.device, self._device)
            if operand.nbytes < self.span:
                raise InputError(f"{name} has {operand.nbytes:,} bytes, and needs {self.span:,}.")
            return operand.address
        view = view_of(operand, name, self._written, self._device, stream)
        if view is None:
            raise InputError(
                f"{name} is a {type(operand).__name__}, not a tensor, array, GpuBuffer or address."
            )
        self._check(view)
        if is_torch_tensor(operand):
            traits = operand.dtype, operand.shape, operand.stride(), operand.device
            self.last_tensor = type(operand), *traits
        return view.address

    def _check(self, view: View) -> None:
        matrix = self.matrix
        check_device(matrix.name, view.device, self._device)
        if view.dtype != self._type_name:
            raise InputError(f"{matrix.name} is {view.dtype}, not {self._type_name}.")
        shape, strides = dense(view.shape) if view.strides is None else (view.shape, view.strides)
        if isinstance(matrix, Tensor):
            layouts.check_tensor(matrix, (shape, strides))
        else:
            if not self._written and matrix.batch == 1 and len(shape) == 3 and strides[0] == 0:
                shape, strides = shape[1:], strides[1:]  # Expanded over the batch.
            layouts.check_matrix(matrix, (shape, strides), self._declared_transposed)
        if self._broadcasts_to:
            wanted, output = matrix.logical_shape, self._broadcasts_to.logical_shape
            layouts.check_broadcast(matrix.name, shape, wanted, output)
