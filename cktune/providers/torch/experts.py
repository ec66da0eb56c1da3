"""Grouped GEMMs and expert layers as the calls that a PyTorch program would make."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cktune.model.routed_problem import RoutedProblem
from cktune.ops.moe.problem import Gate, MoeProblem
from cktune.providers.torch.quantised import dequantised

_VECTOR_BYTES = 16
_MOST_GROUPS = 1023
_CLAMP_LIMIT, _SIGMOID_SLOPE = 7.0, 1.702

GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


class Projection(NamedTuple):
    """One of an expert's two linear layers, for all experts."""

    weights: Tensor
    """[experts, N, K], with either of the last two axes contiguous."""
    bias: Tensor | None


def has_grouped_kernel(problem: RoutedProblem, device: torch.device) -> bool:
    """Whether `torch._grouped_mm` is one kernel. Otherwise it waits for the GPU, and loops."""
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return False
    matrices = (x.tensor for x in problem.operands if x.vectorised)
    is_aligned = all(matrix.bytes_of(matrix.ld) % _VECTOR_BYTES == 0 for matrix in matrices)
    return is_aligned and problem.router.experts <= _MOST_GROUPS


def grouped_product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`torch._grouped_mm` of [M, K] by [groups, K, N] or by [K, N], whatever their alignment."""
    if len(offsets) <= _MOST_GROUPS and b.shape[-1] % 8 == 0 and all(map(_is_aligned, (a, b))):
        return torch._grouped_mm(a, b, offsets)
    groups = [slice(start, end) for start, end in pairwise([0, *offsets.tolist()])]
    if b.dim() == 2:
        return torch.stack([a[:, rows] @ b[rows] for rows in groups])
    unassigned = a.new_zeros(len(a) - groups[-1].stop, b.shape[-1])
    products = [a[rows] @ weights for rows, weights in zip(groups, b, strict=True)]
    return torch.cat([*products, unassigned])


def _is_aligned(tensor: Tensor) -> bool:
    """Whether each line of each matrix starts on a multiple of 16 bytes."""
    (rows, columns), (*outer, down, across) = tensor.shape[-2:], tensor.stride()
    if not ((across == 1 and down >= columns) or (down == 1 and across >= rows)):
        return False
    steps = (*outer, max(down, across), tensor.storage_offset())
    return all(step * tensor.element_size() % _VECTOR_BYTES == 0 for step in steps)


def gated(projected: Tensor, gate: Gate, interleaved: bool) -> Tensor:
    g, u = (projected[:, ::2], projected[:, 1::2]) if interleaved else projected.chunk(2, -1)
    if gate is Gate.SWIGLU:
        return functional.silu(g) * u
    if gate is Gate.CLAMPED:
        g, u = g.clamp(max=_CLAMP_LIMIT), u.clamp(-_CLAMP_LIMIT, _CLAMP_LIMIT)
        return (u + 1) * (g * torch.sigmoid(g * _SIGMOID_SLOPE))
    return functional.gelu(g, approximate="none" if gate is Gate.GEGLU else "tanh") * u


def expert_layer(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    down: Projection,
    gate: Gate,
    interleaved: bool,
    multiply: GroupedProduct = grouped_product,
) -> Tensor:
    """The steps of transformers' `grouped_mm` experts. None of them waits for the GPU."""
    (tokens, top_k), experts = topk_ids.shape, len(up.weights)
    is_skipped = (topk_ids < 0) | (topk_ids >= experts)
    sorted_ids, order = topk_ids.masked_fill(is_skipped, experts).flatten().sort()
    each_expert = torch.arange(experts, dtype=sorted_ids.dtype, device=x.device)
    offsets = torch.searchsorted(sorted_ids, each_expert, right=True, out_int32=True)

    def project(rows: Tensor, projection: Projection) -> Tensor:
        product = multiply(without_skipped(rows), projection.weights.mT, offsets)
        if projection.bias is not None:
            product += projection.bias.index_select(0, sorted_ids.clamp(max=experts - 1))
        return without_skipped(product)

    def without_skipped(rows: Tensor) -> Tensor:
        """A grouped product leaves the rows after its last group unwritten, and so does its
        backward pass. Their contents must not reach any gradient."""
        if not rows.requires_grad:
            return rows
        return rows.masked_fill((sorted_ids == experts).unsqueeze(-1), 0)

    projected = project(x.index_select(0, order // top_k), up)
    outputs = project(gated(projected, gate, interleaved), down)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    terms = outputs.index_select(0, places).view(tokens, top_k, x.shape[-1])
    terms.masked_fill_(is_skipped.unsqueeze(-1), 0)
    return (terms * topk_weights.to(x.dtype).unsqueeze(-1)).sum(1, dtype=x.dtype)


class RoutedProgram:
    """Called with 3-D operands by slot, it returns a result that PyTorch allocates."""

    def __init__(self, problem: Any) -> None:
        self._problem = problem
        self._slots = {operand.name: operand.slot for operand in problem.operands}

    def __call__(self, tensors: Mapping[int, Tensor]) -> Tensor:
        problem, named = self._problem, {x: tensors[slot] for x, slot in self._slots.items()}
        if isinstance(problem, MoeProblem):
            return self._layer(problem, named)
        a, offsets = named["a"][0], named["offsets"].flatten()
        if problem.is_weight_gradient:
            return grouped_product(a.T, named["b"][0], offsets)
        return grouped_product(a, self._weights(named, "b", "_b", a.dtype).mT, offsets)

    def _layer(self, problem: MoeProblem, operands: Mapping[str, Tensor]) -> Tensor:
        x, ids, weights = (operands[name][0] for name in ("x", "topk_ids", "topk_weights"))
        up, down = (
            Projection(
                self._weights(operands, f"w{number}", number, x.dtype),
                operands[f"bias{number}"][0] if problem.bias else None,
            )
            for number in "12"
        )
        return expert_layer(x, ids, weights, up, down, problem.gate, problem.interleaved)

    def _weights(
        self, operands: Mapping[str, Tensor], name: str, suffix: str, dtype: torch.dtype
    ) -> Tensor:
        """As [experts, N, K]. `suffix` ends the names of their scales and zero points."""
        problem, stored = self._problem, operands[name]
        if problem.weight_format:
            scales, zeros = operands[f"scale{suffix}"], operands.get(f"zero{suffix}")
            return dequantised(problem.b_dtype, stored, scales, zeros, dtype)
        return stored.mT if problem.layout.b_row_major else stored
