"""Watching a PyTorch program's calls, for `capture`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from cktune.errors import InputError
from cktune.model.cells import data_type
from cktune.model.reading import ProblemReading, Reading
from cktune.workloads import expert_layers
from cktune.workloads.formats import pytorch
from cktune.workloads.formats.aten import HIDDEN_PRODUCT
from cktune.workloads.meta_device import fused_operators_kept_whole, is_fused_on_a_gpu


class Recorder(Protocol):
    def _record(self, readings: Sequence[Reading]) -> None: ...

    def _skip(self, what: str, reason: str) -> None: ...


@contextmanager
def observing(recorder: Recorder) -> Iterator[None]:
    was_fused = torch.backends.mha.get_fastpath_enabled()
    # The fast path runs a whole transformer layer as one operator, which hides its GEMMs.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        expert_calls = expert_layers.calls_passed_to(_run_expert_layer)
        with fused_operators_kept_whole(), expert_calls, _Observer(recorder):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


class _Observer(TorchDispatchMode):  # type: ignore[misc]
    """It sits below autograd and autocast, so it sees backward passes and the types that run."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self._records: Callable[[Any], bool] = lambda operator: True

    @contextmanager
    def recording_only(self, records: Callable[[Any], bool]) -> Iterator[None]:
        before, self._records = self._records, records
        try:
            yield
        finally:
            self._records = before

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if is_fused_on_a_gpu(operator, arguments):
            self.recorder._skip(str(operator.overloadpacket), HIDDEN_PRODUCT)
            return operator(*arguments, **options)
        # In inference mode `linear`, `matmul` and `conv2d` arrive whole. Their C++ must run
        # in the caller's state, since it chooses between mm and bmm by `requires_grad`.
        if pytorch.is_composite(operator):
            with self, enable_reentrant_dispatch():
                key = torch.DispatchKey.CompositeImplicitAutograd
                return operator._op_dk(key, *arguments, **options)
        result = operator(*arguments, **options)
        if self._records(operator):
            try:
                self.recorder._record(pytorch.read(operator, arguments, options, result))
            except InputError as error:
                self.recorder._skip(str(operator.overloadpacket), str(error))
        return result


def _run_expert_layer(
    implementation: Callable[..., Tensor], layer: nn.Module, *routing: Tensor, **named: Any
) -> Tensor:
    """The layer is one problem. With gradients it runs as grouped GEMMs, so those count too."""
    observers = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, _Observer)]
    if not observers or named or len(routing) != 3 or not routing[1].numel():
        return implementation(layer, *routing, **named)
    x, ids, _ = routing
    try:
        problem = expert_layers.layer_problem(layer, ids[..., 0].numel(), ids.shape[-1], "bf16")
        reading = ProblemReading(problem, None).with_dtype(data_type(str(layer.down_proj.dtype)))
    except InputError as error:
        for observer in observers:
            observer.recorder._skip(f"{type(layer).__name__} as one expert layer", str(error))
        return implementation(layer, *routing)
    tensors = *routing, *layer.parameters()
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    with ExitStack() as stack:
        for observer in observers:
            observer.recorder._record([reading])
            stack.enter_context(observer.recording_only(lambda op: trains and _is_grouped(op)))
        if x.is_meta and not trains:  # Most implementations would need the ids' values.
            return torch.empty_like(x)
        return implementation(layer, *routing)


def _is_grouped(operator: Any) -> bool:
    return bool(operator.overloadpacket.__name__.endswith("grouped_mm"))
