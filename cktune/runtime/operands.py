"""From whatever the caller passes as operands to addresses that are safe to use."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from cktune.errors import InputError
from cktune.model.arch import Backend, architecture
from cktune.model.matrix import Tensor, dense
from cktune.model.operands import OperandSpec
from cktune.model.problems import AnyProblem
from cktune.runtime import launcher, layouts
from cktune.runtime.buffers import GpuBuffer
from cktune.runtime.device import Device
from cktune.runtime.discovery import check_usable
from cktune.runtime.dlpack import View
from cktune.runtime.views import check_device, is_torch_tensor, view_of

Operand = Any
"""A GpuBuffer, a raw address, a PyTorch tensor, a NumPy array, or a DLPack producer."""
Stream = Any
"""A raw stream handle or a PyTorch stream. None is the operands' current stream."""

_ADDRESS_LIMIT = 1 << 64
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
    """Checks operands against one problem. Nothing is copied.

    The launcher does the checking (native/launch/python/operands.h). It turns to an
    `_OperandChecker` for all but a PyTorch tensor like the last one that passed.
    """

    def __init__(self, problem: AnyProblem, device: Device, alignment: int = 1) -> None:
        """`alignment` is what `read` expects of the vectorised operands' addresses, in bytes."""
        check_usable(device)
        specs = problem.operands
        checkers = [_OperandChecker(problem, spec, device, alignment) for spec in specs]
        result = specs.index(problem.result)
        self.read: Callable[[Sequence[Operand], int], tuple[list[int], bool]] = (
            launcher.native().operand_reader(checkers, result, problem.slot_count)
        )
        """Takes the operands in the problem's order, and a stream. Returns the addresses by slot,
        with a null workspace, and whether they are aligned as expected."""


class _OperandChecker:
    """Checks whatever is passed as one operand."""

    def __init__(
        self, problem: AnyProblem, spec: OperandSpec, device: Device, alignment: int
    ) -> None:
        matrix = self.matrix = spec.tensor
        # The launcher reads these. All but the slot are in bytes.
        self.slot, self.span = int(spec.slot), min(matrix.span_bytes, _ADDRESS_LIMIT - 1)
        self.line, self.pitch = matrix.bytes_of(matrix.inner), matrix.bytes_of(matrix.ld)
        self.element_bytes = matrix.bytes_of(1)
        self.alignment = max(self.element_bytes, alignment if spec.vectorised else 1)
        self._problem, self._device, self._written = problem, device, spec.role.is_written
        self._broadcasts_to = problem.result.tensor if spec.broadcasts else None
        self._declared_transposed = matrix.name in problem.transposed
        self._type_name = architecture(device.model.arch).array_name(matrix.dtype)

    def inspect(self, operand: Operand, stream: int) -> int:
        """Its address, if it fits."""
        try:
            address = operand if isinstance(operand, int) else self._address_of(operand, stream)
            if not 0 < address < _ADDRESS_LIMIT or address % self.element_bytes:
                raise InputError(
                    f"{self.matrix.name}'s address {address:#x} is null or misaligned."
                )
        except InputError as error:
            raise InputError(f"The operands do not fit {self._problem}: {error}") from None
        return address

    def refuse_overlap(self) -> NoReturn:
        output, problem = self._problem.result.tensor, self._problem
        raise InputError(
            f"{output.name} overlaps {self.matrix.name}. Give {problem} an output of its own."
        )

    def _address_of(self, operand: Operand, stream: int) -> int:
        name = self.matrix.name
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
        if is_torch_tensor(operand) and (torch := sys.modules.get("torch")):
            launcher.read_tensors_of(torch)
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
