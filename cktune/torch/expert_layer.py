"""`experts`: a whole mixture-of-experts layer as one operator."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cktune.errors import InputError
from cktune.ops.moe.problem import Gate
from cktune.providers.torch.experts import GroupedProduct, Projection, expert_layer, grouped_product
from cktune.torch.grouped import routed_grouped_mm
from cktune.torch.named_calls import NamedOperator, checked_product
from cktune.torch.operators import needs_any_gradient
from cktune.torch.products import NamedCall, NotAGemmError, Product, activation_type
from cktune.torch.router import SHARED
from cktune.torch.weights import QuantisedWeights, dequantised_weights, format_fields, logical_shape
from cktune.workloads.expert_layers import problem_for


class Arguments(NamedTuple):
    """The operator's. Its tensors are named and stored as the operands of a `MoeProblem`."""

    gate: str
    interleaved: bool
    transposed: bool
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    w1: Tensor
    w2: Tensor
    bias1: Tensor | None = None
    bias2: Tensor | None = None
    scale1: Tensor | None = None
    zero1: Tensor | None = None
    scale2: Tensor | None = None
    zero2: Tensor | None = None

    def named_call(self) -> NamedCall:
        tensors = dict(zip(self._fields[3:], self[3:], strict=True))
        return NamedCall.of(_read, *self[:3], **tensors)


def experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w1: Tensor | QuantisedWeights,
    w2: Tensor | QuantisedWeights,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    *,
    gate: str = "swiglu",
    interleaved: bool = False,
) -> Tensor:
    """For each token, the sum of its experts' `gate(x @ w1.T + bias1) @ w2.T + bias2`, weighted.

    `x` is [tokens, hidden], and the ids and their weights are [tokens, top_k]. `w1` is
    [experts, 2 * intermediate, hidden] and `w2` is [experts, hidden, intermediate]. An id that is
    out of range is skipped.
    """
    if (bias1 is None) != (bias2 is None):
        raise InputError("Pass both bias1 and bias2, or neither.")
    routing, transposed = (x, topk_ids, topk_weights), False
    scales: tuple[Tensor | None, ...] = ()
    if isinstance(w1, QuantisedWeights) and isinstance(w2, QuantisedWeights):
        if w1.k_order is not None or w2.k_order is not None:
            raise InputError("Experts' weights cannot have groups that a g_idx scatters along K.")
        scales, w1, w2 = (w1.scales, w1.zeros, w2.scales, w2.zeros), w1.weight, w2.weight
    elif not (isinstance(w1, Tensor) and isinstance(w2, Tensor)):
        raise InputError("w1 and w2 must both be tensors, or both be QuantisedWeights.")
    elif w1.dim() == w2.dim() == 3 and not w1.is_contiguous() and w1.mT.is_contiguous():
        transposed, w1, w2 = True, w1.mT, w2.mT
    arguments = Arguments(gate, interleaved, transposed, *routing, w1, w2, bias1, bias2, *scales)
    return routed_experts(arguments, SHARED)


def routed_experts(arguments: Arguments, router: int) -> Tensor:
    """A backward pass needs the values between the two products, which the fused layer drops."""
    if needs_any_gradient(*arguments[3:]):
        return in_steps(arguments, partial(routed_grouped_mm, router=router))
    return _EXPERTS(*arguments, router)


def in_steps(arguments: Arguments, multiply: GroupedProduct = grouped_product) -> Tensor:
    """PyTorch's operators around two grouped products."""

    def weights(stored: Tensor, scales: Tensor | None, zeros: Tensor | None) -> Tensor:
        if scales is not None:
            return dequantised_weights(stored, scales, zeros, arguments.x.dtype)
        return stored.mT if arguments.transposed else stored

    up = Projection(weights(arguments.w1, arguments.scale1, arguments.zero1), arguments.bias1)
    down = Projection(weights(arguments.w2, arguments.scale2, arguments.zero2), arguments.bias2)
    routing = arguments.x, arguments.topk_ids, arguments.topk_weights
    return expert_layer(*routing, up, down, _gate(arguments.gate), arguments.interleaved, multiply)


def _gate(name: str) -> Gate:
    """`Gate.of`, in a form that `torch.compile` can trace for the usual spellings."""
    return _GATES[name] if name in _GATES else Gate.of(name)


def _read(
    operands: Mapping[str, Tensor], gate: str, interleaved: bool, transposed: bool
) -> Product:
    x, ids, w1 = operands["x"], operands["topk_ids"], operands["w1"]
    if (x.dim(), ids.dim(), w1.dim()) != (2, 2, 3):
        raise InputError(
            f"x, topk_ids and w1 have {x.dim()}, {ids.dim()} and {w1.dim()} dimensions, "
            "but must have 2, 2 and 3."
        )
    if ids.dtype not in (torch.int32, torch.int64):
        raise InputError(f"topk_ids is {ids.dtype}, but must be int32 or int64.")
    fields: dict[str, Any] = {"gate": gate, "interleaved": interleaved, "bias": "bias1" in operands}
    if "scale1" in operands:
        fields |= format_fields(w1, operands["scale1"], operands.get("zero1"))
        if ("zero1" in operands) != ("zero2" in operands):
            raise NotAGemmError("only one of w1 and w2 has zero points")
    elif x.dtype is w1.dtype is torch.float32:
        raise NotAGemmError(f"the operands are {x.dtype}")
    fields["dtype"] = activation_type(x)
    problem = problem_for(len(x), ids.shape[1], logical_shape(w1), transposed, **fields)
    return checked_product(problem, tuple(x.shape), operands, ["x", "topk_ids", "topk_weights"])


_GATES = {gate.value: gate for gate in Gate}
_EXPERTS = NamedOperator(
    "experts(str gate, bool interleaved, bool transposed, Tensor x, Tensor topk_ids, "
    "Tensor topk_weights, Tensor w1, Tensor w2, Tensor? bias1, Tensor? bias2, Tensor? scale1, "
    "Tensor? zero1, Tensor? scale2, Tensor? zero2, int router) -> Tensor",
    describe=lambda *given: Arguments(*given).named_call(),
    on_pytorch=lambda *given: in_steps(Arguments(*given)),
    fake=lambda *given: Arguments(*given).x.new_empty(Arguments(*given).x.shape),
)
