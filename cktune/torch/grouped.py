"""`grouped_mm`, and its derivatives."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cktune.errors import InputError
from cktune.ops.grouped.problem import GroupedProblem
from cktune.providers.torch.experts import grouped_product
from cktune.torch.named_calls import NamedOperator, checked_product
from cktune.torch.operators import needs_any_gradient
from cktune.torch.products import NamedCall, NotAGemmError, Product, activation_type
from cktune.torch.router import SHARED
from cktune.torch.weights import QuantisedWeights, dequantised_weights, format_fields, logical_shape


def grouped_mm(a: Tensor, b: Tensor | QuantisedWeights, offsets: Tensor) -> Tensor:
    """`torch._grouped_mm`, on a kernel that `prepare` or `patch` has loaded.

    `a` is [M, K], and `b` is [groups, K, N] or quantised [groups, N, K] weights. `offsets` has the
    int32 end of each group of rows. If `b` is [K, N], the offsets divide K, and the result is
    [groups, M, N]: that is the weights' gradient.
    """
    if not isinstance(b, QuantisedWeights):
        return routed_grouped_mm(a, b, offsets, SHARED)
    if b.weight.dim() != 3:
        raise InputError(
            f"b has shape {logical_shape(b.weight)}, but quantised weights must be [groups, N, K]."
        )
    if needs_any_gradient(a):
        return routed_grouped_mm(a, b.dequantised(a.dtype).mT, offsets, SHARED)
    if b.k_order is not None:
        a = a.index_select(-1, b.k_order)
    return _GROUPED(a, b.weight, offsets, b.scales, b.zeros, SHARED)


def routed_grouped_mm(a: Tensor, b: Tensor, offsets: Tensor, router: int) -> Tensor:
    return _GROUPED(a, b, offsets, None, None, router)


def _call(
    a: Tensor, b: Tensor, offsets: Tensor, scales: Tensor | None, zeros: Tensor | None
) -> NamedCall:
    """With `scales`, B is as `QuantisedWeights` holds it."""
    if a.dim() != 2 or b.dim() not in (2, 3) or offsets.dim() != 1:
        raise InputError(
            f"a, b and offsets have {a.dim()}, {b.dim()} and {offsets.dim()} dimensions, "
            "but must have 2, then 2 or 3, and 1."
        )
    if scales is not None:
        layout = "rcr"
    elif b.dim() == 2:
        layout, a = "crr", a.T
    elif _is_column_major(b):
        layout, b = "rcr", b.mT
    else:
        layout = "rrr"
    return NamedCall.of(_read, layout, a=a, b=b, offsets=offsets, scale_b=scales, zero_b=zeros)


def _is_column_major(matrices: Tensor) -> bool:
    return bool(matrices.stride(-2) == 1 and matrices.stride(-1) != 1)


def _read(operands: Mapping[str, Tensor], layout: str) -> Product:
    a, b, groups, fields = operands["a"], operands["b"], len(operands["offsets"]), {}
    if "scale_b" in operands:
        fields = format_fields(b, operands["scale_b"], operands.get("zero_b"))
    elif a.dtype is not b.dtype:
        raise InputError(f"a is {a.dtype} and b is {b.dtype}, but they must have one type.")
    elif a.dtype is torch.float32:
        raise NotAGemmError(f"the operands are {a.dtype}")
    m, k = a.shape[::-1] if layout == "crr" else a.shape
    n = logical_shape(b)[-2 if layout == "rcr" else -1]
    problem = GroupedProblem(m, n, k, groups, activation_type(a), layout, **fields)
    if layout == "crr":
        return checked_product(problem, (groups, m, n), operands, converted=["a", "b"])
    return checked_product(problem, (m, n), operands, converted=["a"])


def _on_pytorch(
    a: Tensor, b: Tensor, offsets: Tensor, scales: Tensor | None, zeros: Tensor | None
) -> Tensor:
    if scales is not None:
        b = dequantised_weights(b, scales, zeros, a.dtype).mT
    # As cktune's kernels read them. PyTorch's would leave its operands.
    rising = offsets.clamp(0, a.shape[1 if b.dim() == 2 else 0]).cummax(0).values
    return grouped_product(a, b, rising)


def _fake(a: Tensor, b: Tensor, offsets: Tensor, scales: Tensor | None, _: Tensor | None) -> Tensor:
    if b.dim() == 2:
        return a.new_empty(offsets.shape[0], a.shape[0], b.shape[1])
    return a.new_empty(a.shape[0], b.shape[2 if scales is None else 1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, offsets, *_, ctx.router = inputs
    ctx.save_for_backward(a, b, offsets)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The same problems as in PyTorch's own backward pass, which are those that `capture` saw."""
    (a, b, offsets), gradient = ctx.saved_tensors, gradient.contiguous()
    wants_a, wants_b = ctx.needs_input_grad[:2]
    for_a = for_b = None

    def for_rows(rows: Tensor, matrices: Tensor) -> Tensor:
        """Rows that are in no group have no effect, and the product leaves them unwritten."""
        is_unassigned = torch.arange(rows.shape[0], device=rows.device) >= offsets.max()
        product = routed_grouped_mm(rows, matrices, offsets, ctx.router)
        return product.masked_fill(is_unassigned.unsqueeze(-1), 0)

    if b.dim() == 2:
        for_a = for_rows(b, gradient.mT).T if wants_a else None
        for_b = for_rows(a.T, gradient) if wants_b else None
        return for_a, for_b, None, None, None, None
    if wants_a:
        for_a = for_rows(gradient, b.mT)
    if wants_b and _is_column_major(b):  # The gradient is laid out as the weights are.
        for_b = routed_grouped_mm(gradient.T, a, offsets, ctx.router).mT
    elif wants_b:
        for_b = routed_grouped_mm(a.T, gradient, offsets, ctx.router)
    return for_a, for_b, None, None, None, None


_GROUPED = NamedOperator(
    "grouped_mm(Tensor a, Tensor b, Tensor offsets, Tensor? scales, Tensor? zeros, int router) "
    "-> Tensor",
    _call,
    _on_pytorch,
    _fake,
)
_GROUPED.set_derivative(_save, _backward)
