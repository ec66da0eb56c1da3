"""Constant operands that a Python function lays out anew, such as a library's own weight packing.

To the rest of cktune this is a plan's `Repack`: it runs once, is never timed, and its bytes rotate
with the other operands. All of the function's tensors share one buffer.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cktune.errors import KernelRaisedError
from cktune.model.matrix import Form, Tensor, dense
from cktune.model.operands import OperandSpec
from cktune.model.plan import Repack, Slot, round_up
from cktune.model.types import DataType
from cktune.runtime.repacking import BoundRepack
from cktune.runtime.torch_memory import TorchMemory

_ALIGNMENT = 256
_VIEWS_KEPT = 4096

Prepare = Callable[[dict[str, Any]], Mapping[str, Any]]
"""Given the constant operands by name, it returns tensors and other values by name."""


class _Place(NamedTuple):
    offset: int
    dtype: Any
    form: Form


class TorchRepack:
    def __init__(
        self,
        memory: TorchMemory,
        constants: Mapping[OperandSpec, Form],
        prepare: Prepare,
        format_name: str,
    ) -> None:
        """This calls `prepare` on operands of zeros, to learn the sizes of its tensors."""
        self._memory, self._prepare = memory, prepare
        self._constants = [
            (spec, memory.viewer(spec.tensor, form)) for spec, form in constants.items()
        ]
        torch = memory.torch
        with memory.on_stream(0):
            zeros = {spec.slot: memory.zero_bytes(spec.tensor.span_bytes) for spec in constants}
            sample = prepare(self._given({slot: x.data_ptr() for slot, x in zeros.items()}))
        self._others = {name: x for name, x in sample.items() if not torch.is_tensor(x)}
        self._places, size = self._layout(sample)
        buffer = Tensor.of("repacked", DataType.UINT8, (size,))
        self._bytes_at = memory.viewer(buffer, dense((size,)))
        self.slot = min(zeros)
        """Where a launch finds the buffer."""
        self.bound = BoundRepack(Repack(self.slot, format_name, size, ()), self._repack)
        self.prepared_at = lru_cache(_VIEWS_KEPT)(self._prepared_at)
        """What `prepare` returned, with its tensors in the buffer at an address."""

    def _given(self, addresses: Mapping[int, int] | Sequence[int]) -> dict[str, Any]:
        return {spec.name: view(addresses[spec.slot]) for spec, view in self._constants}

    def _layout(self, prepared: Mapping[str, Any]) -> tuple[dict[str, _Place], int]:
        torch, places, size = self._memory.torch, {}, 0
        for name, tensor in prepared.items():
            if torch.is_tensor(tensor):
                strides = torch.empty_like(tensor, device="meta").stride()  # Dense, in its order.
                places[name] = _Place(size, tensor.dtype, (tuple(tensor.shape), strides))
                size += round_up(tensor.nbytes, _ALIGNMENT)
        return places, max(size, _ALIGNMENT)

    def _prepared_at(self, address: int) -> dict[str, Any]:
        buffer = self._bytes_at(address)
        with self._memory.torch.inference_mode(False):  # They are kept, and may be used outside.
            return self._others | {
                name: buffer[place.offset :].view(place.dtype).as_strided(*place.form)
                for name, place in self._places.items()
            }

    def _repack(self, addresses: Sequence[int], stream: int) -> None:
        with self._memory.on_stream(stream):
            prepared = self._prepare(self._given(addresses))
            if self._layout(prepared)[0] != self._places:
                raise KernelRaisedError(
                    "the names, shapes or types of the tensors that `prepare` returns depend on "
                    "the operands' values"
                )
            for name, value in self._others.items():
                if isinstance(value, str | int | float) and prepared.get(name) != value:
                    raise KernelRaisedError(
                        f"the entry `{name}` that `prepare` returns is no tensor, and so must not "
                        "depend on the operands' values"
                    )
            targets = self.prepared_at(addresses[Slot.WORKSPACE])
            for name in self._places:
                targets[name].copy_(prepared[name].detach())
