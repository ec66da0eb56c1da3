"""From whatever the caller passes as A, B and C to three addresses that are safe to use."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.model.arch import Backend, architecture
from cktune.model.matrix import Matrix, Tensor, dense
from cktune.model.problems import AnyProblem
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.elementwise.problem import ElementwiseProblem
from cktune.runtime import layouts
from cktune.runtime.buffers import GpuBuffer
from cktune.runtime.device import Device
from cktune.runtime.discovery import check_usable
from cktune.runtime.dlpack import View
from cktune.runtime.views import check_device, is_torch_tensor, view_of

Operand = Any
"""A GpuBuffer, a raw address, a PyTorch tensor, a NumPy array, or a DLPack producer."""
Scales = tuple[Operand, Operand] | None
"""A's and B's, in fp32 on the device."""
DTensors = Sequence[Operand] | Mapping[str, Operand] | None
"""What a formula reads: by name, or in the sorted order of the names."""
Stream = Any
"""A raw stream handle or a PyTorch stream. None is the operands' current stream."""

_CPU = Backend.CPU  # Every launch asks, and looking up a member of an enum is slow.


class Extras(NamedTuple):
    scales: Scales = None
    d_tensors: DTensors = None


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
        self._problem = problem
        a, b, c = problem.operands
        self._a = _Slot(a, device, declared_transposed="A" in problem.transposed)
        self._b = _Slot(b, device, declared_transposed="B" in problem.transposed)
        self._c = _Slot(c, device, written=True)
        if isinstance(problem, ElementwiseProblem) and len(problem.inputs) == 1:
            self._b = _Absent(b, device)
        self._d_tensors = {matrix.name: _Slot(matrix, device) for matrix in problem.d_tensors}
        self._scales = [_Slot(matrix, device) for matrix in problem.scales]
        # B's scales are not among these: a weight's are usually kept as (N, 1), like the weight.
        broadcast = [*self._d_tensors.values(), *self._scales[:1]]
        if isinstance(problem, ElementwiseProblem):
            broadcast += [self._a, self._b]
        if not isinstance(problem, ConvProblem):
            for slot in broadcast:
                slot.broadcasts_to = c

    def addresses(self, a: Operand, b: Operand, c: Operand, stream: int) -> tuple[int, int, int]:
        try:
            a_start = self._a.read(a, stream)
            b_start = self._b.read(b, stream)
            c_start = self._c.read(c, stream)
        except InputError as error:
            raise InputError(f"The operands do not fit {self._problem}: {error}") from None
        c_end = c_start + self._c.span
        if a_start < c_end and c_start < a_start + self._a.span:
            self._refuse_overlap(self._a.matrix, c_start - a_start)
        if b_start < c_end and c_start < b_start + self._b.span:
            self._refuse_overlap(self._b.matrix, c_start - b_start)
        return a_start, b_start, c_start

    def extras(self, extras: Extras, c: int, stream: int) -> list[int]:
        """The addresses of the scales, and then of the D tensors. `c` is C's."""
        addresses = []
        if self._scales or extras.scales is not None:
            scales = self._listed_scales(extras.scales)
            addresses += self._read_inputs("scales", self._scales, scales, c, stream)
        if self._d_tensors or extras.d_tensors is not None:
            slots, tensors = self._d_tensors.values(), self._listed_d_tensors(extras.d_tensors)
            addresses += self._read_inputs("D tensors", slots, tensors, c, stream)
        return addresses

    def _listed_scales(self, scales: Scales) -> Sequence[Operand]:
        if not self._scales:
            raise InputError(f'{self._problem} has no scales. Give it scale="tensor" or "row".')
        if not isinstance(scales, (tuple, list)) or len(scales) != 2:
            raise InputError(f"{self._problem} needs scales=(A's, B's).")
        return scales

    def _listed_d_tensors(self, d_tensors: DTensors) -> Sequence[Operand]:
        names = self._d_tensors.keys()
        if isinstance(d_tensors, (tuple, list)) and len(d_tensors) == len(names):
            return d_tensors
        if isinstance(d_tensors, Mapping) and d_tensors.keys() == names:
            return [d_tensors[name] for name in names]
        wanted = f"[{', '.join(names)}], or a dict of those" if names else "none"
        raise InputError(f"For d_tensors, run_fused of {self._problem} takes {wanted}.")

    def _read_inputs(
        self, kind: str, slots: Iterable["_Slot"], operands: Sequence[Operand], c: int, stream: int
    ) -> list[int]:
        addresses = []
        for slot, operand in zip(slots, operands, strict=True):
            try:
                address = slot.read(operand, stream)
            except InputError as error:
                raise InputError(f"The {kind} do not fit {self._problem}: {error}") from None
            if address < c + self._c.span and c < address + slot.span:
                self._refuse_overlap(slot.matrix, c - address)
            addresses.append(address)
        return addresses

    def _refuse_overlap(self, source: Matrix, distance: int) -> None:
        """Column slices of one wider matrix interleave without sharing an element."""
        output = self._c.matrix
        pitch = source.ld * source.dtype.size
        gap = range(source.inner * source.dtype.size, pitch - output.inner * output.dtype.size + 1)
        if pitch != output.ld * output.dtype.size or distance % pitch not in gap:
            raise InputError(
                f"C overlaps {source.name}. Give {self._problem} an output of its own."
            )


class _Slot:
    """Checks whatever is passed as one operand."""

    def __init__(
        self,
        matrix: Matrix,
        device: Device,
        *,
        written: bool = False,
        declared_transposed: bool = False,
    ) -> None:
        self.matrix, self.span = matrix, matrix.span_bytes
        self.broadcasts_to: Matrix | None = None
        """C, for an operand that NumPy would broadcast against it."""
        self._device, self._written = device, written
        self._declared_transposed = declared_transposed
        self._type_name = architecture(device.model.arch).array_name(matrix.dtype)
        self._element_bytes = matrix.dtype.size
        self._last_tensor: tuple[Any, Any, Any, Any, Any] = (None, None, None, None, None)
        """The traits of the last PyTorch tensor that passed. Its like need no second look."""

    def read(self, operand: Operand, stream: int) -> int:
        kind, dtype, shape, strides, device = self._last_tensor
        if (
            type(operand) is kind
            and operand.dtype is dtype
            and operand.shape == shape
            and operand.stride() == strides
            and operand.device == device
            and not operand.is_neg()
        ):
            address: int = operand.data_ptr()
        else:
            address = self._inspect(operand, stream)
        if address <= 0 or address % self._element_bytes:
            raise InputError(f"{self.matrix.name}'s address {address:#x} is null or misaligned.")
        return address

    def _inspect(self, operand: Operand, stream: int) -> int:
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
            self._last_tensor = type(operand), *traits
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
        if self.broadcasts_to:
            wanted, output = matrix.logical_shape, self.broadcasts_to.logical_shape
            layouts.check_broadcast(matrix.name, shape, wanted, output)


class _Absent(_Slot):
    """The B of a formula that has one input."""

    def read(self, operand: Operand, stream: int) -> int:
        if operand is not None:
            raise InputError("its formula has one input, so B must be None.")
        return 0
