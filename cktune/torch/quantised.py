"""`quantised_linear` and `block_scaled_mm`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cktune.errors import InputError
from cktune.model.fusion import BIAS
from cktune.model.weights import SCALE_BLOCK
from cktune.ops.gemm.problem import Problem
from cktune.providers.torch import quantised as pytorchs
from cktune.torch.named_calls import NamedOperator, checked_product
from cktune.torch.operators import as_autocast, needs_any_gradient
from cktune.torch.products import NamedCall, Product, activation_type
from cktune.torch.router import SHARED
from cktune.torch.weights import QuantisedWeights, dequantised_weights, format_fields, logical_shape

_FP8 = torch.float8_e4m3fn
_LARGEST_FP8 = 448.0
_LEAST_BLOCK_MAXIMUM = 1e-10  # So that a block of zeros divides by something.
_OUTPUT_TYPES = torch.float16, torch.bfloat16, torch.float32


def quantised_linear(
    input: Tensor, weights: QuantisedWeights, bias: Tensor | None = None
) -> Tensor:
    """`torch.nn.functional.linear` of fp16 or bf16 activations and quantised weights.

    For block-scaled fp8 weights, each 1x128 of the input is first quantised to fp8 too.
    """
    if not isinstance(weights, QuantisedWeights):
        raise InputError(f"weights must be QuantisedWeights, not a {type(weights).__name__}.")
    *others, k = logical_shape(weights.weight)
    if len(others) != 1 or input.dim() == 0 or input.shape[-1] != k:
        raise InputError(
            f"An input of shape {tuple(input.shape)} cannot be multiplied by weights of shape "
            f"{(*others, k)}."
        )
    x = as_autocast(input).reshape(math.prod(input.shape[:-1]), k)
    bias = None if bias is None else as_autocast(bias)
    if weights.k_order is not None:
        x = x.index_select(1, weights.k_order)
    if weights.weight.dtype is not _FP8:
        y = _FOUR_BIT(x, weights.weight, weights.scales, weights.zeros, bias, SHARED)
    elif needs_any_gradient(x, bias):  # Rounding the input to fp8 has no derivative.
        y = functional.linear(x, weights.dequantised(x.dtype), bias)
    else:
        y = block_scaled_mm(*_in_fp8_blocks(x), weights.weight, weights.scales, bias, x.dtype)
    return y.view(*input.shape[:-1], others[0])


def block_scaled_mm(
    a: Tensor,
    scale_a: Tensor,
    weight: Tensor,
    weight_scale_inv: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`a @ weight.T + bias`, for float8_e4m3fn matrices of [M, K] and [N, K].

    The fp32 scales are [M, K/128] and [N/128, K/128], rounded up, in either memory order.
    """
    return _BLOCK_SCALED(a, scale_a, weight, weight_scale_inv, bias, out_dtype, SHARED)


def _in_fp8_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and their scales with M contiguous."""
    k = x.shape[1]
    blocks = functional.pad(x.float(), (0, -k % SCALE_BLOCK)).unflatten(1, (-1, SCALE_BLOCK))
    scales = blocks.abs().amax(-1).clamp(min=_LEAST_BLOCK_MAXIMUM) / _LARGEST_FP8
    values = (blocks / scales.unsqueeze(-1)).flatten(1)[:, :k].to(_FP8)
    return values, scales.T.contiguous().T


def _four_bit_call(
    x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None
) -> NamedCall:
    return NamedCall.of(_read_four_bit, a=x, b=weight, scale_b=scales, zero_b=zeros, bias=bias)


def _read_four_bit(operands: Mapping[str, Tensor]) -> Product:
    x, weight = operands["a"], operands["b"]
    fields = format_fields(weight, operands["scale_b"], operands.get("zero_b"))
    fields["epilogue"] = BIAS if "bias" in operands else ""
    n, k = logical_shape(weight)
    problem = Problem(len(x), n, k, activation_type(x), **fields)
    return checked_product(problem, (problem.m, problem.n), operands, converted=["a"])


def _four_bit_on_pytorch(
    x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None
) -> Tensor:
    return functional.linear(x, dequantised_weights(weight, scales, zeros, x.dtype), bias)


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])


def _four_bit_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The weights are dequantised again, so no full-size copy waits for the backward pass."""
    (weight, scales, zeros), for_x, for_bias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        for_x = gradient @ dequantised_weights(weight, scales, zeros, gradient.dtype)
    if ctx.needs_input_grad[4]:
        for_bias = gradient.sum(0)
    return for_x, None, None, None, for_bias, None


def _block_scaled_call(
    a: Tensor, scale_a: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: Any
) -> NamedCall:
    operands = {"a": a, "b": weight.mT, "scale_a": scale_a, "scale_b": scales, "bias": bias}
    return NamedCall.of(_read_block_scaled, dtype, **operands)


def _read_block_scaled(operands: Mapping[str, Tensor], out_dtype: torch.dtype) -> Product:
    problem = _block_scaled_problem(operands, out_dtype)
    return checked_product(problem, (problem.m, problem.n), operands, converted=["a"])


def _block_scaled_problem(operands: Mapping[str, Tensor], out_dtype: torch.dtype) -> Problem:
    a, b, scale_a, scale_b = (operands[name] for name in ("a", "b", "scale_a", "scale_b"))
    if any(each.dim() != 2 for each in (a, b, scale_a, scale_b)):
        raise InputError("a, weight and their scales must all be matrices.")
    if a.dtype is not _FP8:
        raise InputError(f"a is {a.dtype}, but must be {_FP8}.")
    if out_dtype not in _OUTPUT_TYPES:
        raise InputError(f"out_dtype is {out_dtype}, but must be fp16, bf16 or fp32.")
    a_axis = "m" if scale_a.T.is_contiguous() else "k"
    b_axis = "k" if scale_b.is_contiguous() else "n"
    fields: dict[str, Any] = {"out_dtype": out_dtype, "scale_order": a_axis + b_axis}
    fields["epilogue"] = BIAS if "bias" in operands else ""
    return Problem(len(a), b.shape[1], a.shape[1], "fp8", scale="block", **fields)


def _block_scaled_on_pytorch(
    a: Tensor, scale_a: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: Any
) -> Tensor:
    a, weight, scales = a.contiguous(), weight.contiguous(), scales.contiguous()
    scale_a = scale_a.T.contiguous().T
    operands = _block_scaled_call(a, scale_a, weight, scales, bias, dtype).operands
    problem = _block_scaled_problem(operands, dtype)
    if (
        a.numel()
        and pytorchs.has_block_scaled_mm(a.device)
        and pytorchs.suits_block_scaled_mm(problem)
    ):
        product = torch._scaled_mm(a, weight.T, scale_a, scales.T, out_dtype=dtype)
    else:
        product = pytorchs.dequantised_block_product(a, scale_a, weight, scales)
    return (product if bias is None else product + bias).to(dtype)


_FOUR_BIT = NamedOperator(
    "four_bit_linear(Tensor input, Tensor weight, Tensor scales, Tensor? zeros, Tensor? bias, "
    "int router) -> Tensor",
    _four_bit_call,
    _four_bit_on_pytorch,
    fake=lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]),
)
_FOUR_BIT.set_derivative(_save_weights, _four_bit_backward)
_BLOCK_SCALED = NamedOperator(
    "block_scaled_mm(Tensor a, Tensor scale_a, Tensor weight, Tensor weight_scale_inv, "
    "Tensor? bias, ScalarType out_dtype, int router) -> Tensor",
    _block_scaled_call,
    _block_scaled_on_pytorch,
    fake=lambda a, _, weight, *rest: a.new_empty(a.shape[0], weight.shape[0], dtype=rest[-1]),
)
