"""The GEMM that a call of `linear` or `matmul` comes to."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cktune.errors import InputError
from cktune.model.fusion import BIAS
from cktune.model.problem import Problem
from cktune.model.types import DataType

_TYPES = {torch.float16: DataType.FP16, torch.bfloat16: DataType.BF16, torch.float32: DataType.FP32}


class NotAGemmError(Exception):
    """PyTorch must take the call, if only to refuse it in its own words."""


@dataclass(frozen=True)
class Product:
    problem: Problem
    shape: tuple[int, ...]
    """The output's, which is contiguous."""
    copies_a: bool = False
    """The problem is that of a contiguous copy of A."""

    def with_epilogue(self, epilogue: str) -> "Product":
        return replace(self, problem=replace(self.problem, epilogue=epilogue))


def can_arise(problem: Problem) -> bool:
    """Whether any call could come to this problem."""
    plain = Problem(
        *(problem.m, problem.n, problem.k, problem.dtype, problem.layout),
        batch=problem.batch,
        lda=problem.lda,
        ldb=problem.ldb,
        broadcast=problem.broadcast,
    )
    return problem.dtype.stored in _TYPES.values() and problem in (
        plain,
        replace(plain, epilogue=BIAS),
    )


def must_fuse_bias(problem: Problem) -> bool:
    """Whether adding a bias in a second pass would round twice.

    An fp32 output holds the sum as the kernel had it. A narrower one has rounded it, perhaps to
    infinity, although the sum and the bias together would have fitted.
    """
    return problem.out_dtype is not DataType.FP32


def allows_tf32() -> bool:
    """On a GPU."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def of_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
    if weight.dim() != 2:
        raise NotAGemmError("the weight is not a matrix")
    product = of_matmul(x, weight.T)
    if bias is None:
        return product
    alike = (bias.dtype, bias.device, bias.shape) == (x.dtype, x.device, weight.shape[:1])
    if not (alike and bias.is_contiguous()):
        raise NotAGemmError("the bias is not a contiguous vector like a row of the output")
    if bias.is_neg():
        raise NotAGemmError("an operand is a negated view")
    return product.with_epilogue(BIAS)


def of_matmul(a: Tensor, b: Tensor) -> Product:
    if (a.dtype, a.device) != (b.dtype, b.device):
        raise NotAGemmError("the operands differ in type or device")
    if (dtype := _TYPES.get(a.dtype)) is None:
        raise NotAGemmError(f"the operands are {a.dtype}")
    if a.dim() < 1 or b.dim() < 2:
        raise NotAGemmError("an operand has too few dimensions")
    if not (a.numel() and b.numel()):
        raise NotAGemmError("an operand is empty")
    if a.shape[-1] != b.shape[-2]:
        raise NotAGemmError("the sizes do not agree")
    if a.is_neg() or b.is_neg():
        raise NotAGemmError("an operand is a negated view")
    if dtype is DataType.FP32 and a.is_cuda and allows_tf32():
        dtype = DataType.TF32
    if b.dim() > 2:
        return _batched(a, b, dtype)
    shape = (*a.shape[:-1], b.shape[1])
    try:
        return Product(_problem(a, b, (-1, a.shape[-1]), b.shape, dtype), shape)
    except NotAGemmError:
        # A is an activation or a gradient, which PyTorch would copy too.
        rows = a.new_empty(a.shape)
        return Product(_problem(rows, b, (-1, a.shape[-1]), b.shape, dtype), shape, copies_a=True)


def _batched(a: Tensor, b: Tensor, dtype: DataType) -> Product:
    if a.dim() == 1:
        raise NotAGemmError("it multiplies a vector by a batch")
    # torch.broadcast_shapes would import SymPy in the middle of a request.
    try:
        batch = torch.broadcast_tensors(a[..., 0, 0], b[..., 0, 0])[0].shape
    except RuntimeError:
        raise NotAGemmError("the sizes do not agree") from None
    (m, k), n = a.shape[-2:], b.shape[-1]
    left, right = a.expand(*batch, m, k), b.expand(*batch, k, n)
    return Product(_problem(left, right, (-1, m, k), (-1, k, n), dtype), (*batch, m, n))


def _problem(
    a: Tensor, b: Tensor, a_shape: tuple[int, ...], b_shape: tuple[int, ...], dtype: DataType
) -> Problem:
    try:
        return Problem.from_ab(a.view(a_shape), b.view(b_shape), dtype=dtype).checked()
    except (InputError, RuntimeError):
        raise NotAGemmError("no GEMM has these strides") from None
