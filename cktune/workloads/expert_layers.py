"""The expert layers of Hugging Face's transformers, which is no dependency.

They are the modules that run through its experts interface (`transformers.integrations.moe`).
That interface fixes the names and shapes of their weights, and lets each define its own gate.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cktune.model.cells import UnsupportedError
from cktune.model.plan import ceil_div
from cktune.ops.moe.problem import Gate, MoeProblem
from cktune.providers.torch.experts import gated

_INTERFACE_MODULE = "transformers.integrations.moe"
_PROBE_VALUES = -1e3, -20.0, -7.5, -2.5, -1.0, 0.5, 2.5, 6.5, 7.5, 20.0, 1e3
_FLOAT_TYPES = torch.float16, torch.bfloat16, torch.float32

_lock = threading.Lock()
_originals: list[Any] = []
"""The interface's own `get_interface`, once for each capture in progress."""


class StoredWeights(NamedTuple):
    w1: Tensor
    w2: Tensor
    bias1: Tensor | None
    bias2: Tensor | None
    transposed: bool
    """Whether each matrix is [inputs, outputs]."""


def interface_class(module: nn.Module) -> type | None:
    """The module's class, or the base of it, whose `forward` calls the experts interface."""
    for base in type(module).__mro__:
        code = getattr(vars(base).get("forward"), "__code__", None)
        if code and "experts_interface" in code.co_freevars:
            return base
    return None


def stored_weights(layer: nn.Module) -> StoredWeights:
    bias1 = layer.gate_up_proj_bias if layer.has_bias else None
    bias2 = layer.down_proj_bias if layer.has_bias else None
    return StoredWeights(layer.gate_up_proj, layer.down_proj, bias1, bias2, layer.is_transposed)


def gate_of(layer: nn.Module) -> tuple[Gate, bool]:
    """Its gate, and whether that is interleaved. Raises the reason if no `MoeProblem` is like it.

    Models spell their gates in many ways, so this compares what the layer's own function computes.
    """
    if not layer.has_gate:
        raise UnsupportedError("its experts have no gate.")
    if getattr(layer, "has_post_expert_norm", False):
        raise UnsupportedError("it normalises each expert's output.")
    if (dtype := layer.gate_up_proj.dtype) not in _FLOAT_TYPES:
        raise UnsupportedError(f"its weights are {dtype}.")
    width = layer.gate_up_proj.shape[-1 if layer.is_transposed else -2]
    probe = _probe(width)
    try:
        found = layer._apply_gate(probe.clone())
    except (RuntimeError, TypeError):  # It has parameters of its own, or takes more arguments.
        found = None
    for gate in Gate if isinstance(found, Tensor) and found.is_cpu else ():
        for interleaved in (False, True):
            expected = gated(probe, gate, interleaved)
            if found.shape == expected.shape and torch.allclose(found, expected, 1e-5, 1e-5):
                return gate, interleaved
    raise UnsupportedError(f"its gate is none of {', '.join(Gate)}.")


def _probe(width: int) -> Tensor:
    """Values on both sides of any clamp, in an order that tells halves from interleaving."""
    values = torch.tensor(_PROBE_VALUES, dtype=torch.float32, device="cpu")
    generator = torch.Generator("cpu").manual_seed(0)
    shape = ceil_div(1024, width), width
    return values[torch.randint(len(values), shape, generator=generator, device="cpu")]


def problem_for(
    tokens: int, top_k: int, w1_shape: tuple[int, ...], transposed: bool, **fields: Any
) -> MoeProblem:
    """The problem of a call. A call does not show how many ranks there are, or their skew."""
    experts, *sides = w1_shape
    projected, hidden = sides[::-1] if transposed else sides
    fields |= {"layout": "rrr" if transposed else "rcr"}
    ranks = max(1, ceil_div(top_k, max(experts, 1)))
    return MoeProblem(
        tokens, experts, top_k, hidden, projected // 2, expert_parallel=ranks, **fields
    )


def layer_problem(layer: nn.Module, tokens: int, top_k: int, dtype: object) -> MoeProblem:
    (gate, interleaved), weights = gate_of(layer), stored_weights(layer)
    fields = {"dtype": dtype, "gate": gate, "interleaved": interleaved, "bias": layer.has_bias}
    return problem_for(tokens, top_k, tuple(weights.w1.shape), weights.transposed, **fields)


@contextmanager
def calls_passed_to(observe: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile the interface calls `observe(implementation, layer, *arguments)`.

    Captures that overlap must all pass the same function.
    """
    if (module := sys.modules.get(_INTERFACE_MODULE)) is None:
        yield
        return
    interface = module.ExpertsInterface
    with _lock:
        _originals.append(original := _originals[0] if _originals else interface.get_interface)
        interface.get_interface = lambda *given: partial(observe, original(*given))
    try:
        yield
    finally:
        with _lock:
            _originals.pop()
            if not _originals:
                interface.get_interface = original
