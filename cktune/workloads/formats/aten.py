"""Calls of PyTorch's ATen operators, as a capture, a profiler trace or a compiler's log gives them.

Tensors are row-major, so nothing is swapped. Nothing here needs PyTorch itself.
"""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.model.cells import UnsupportedError, data_type
from cktune.model.plan import ceil_div, round_up
from cktune.model.reading import ProblemReading, Reading
from cktune.model.types import DIRECTIONS
from cktune.model.weights import SCALE_BLOCK
from cktune.ops.conv.problem import layout_name
from cktune.ops.conv.reading import Convolution
from cktune.ops.gemm.reading import Gemm
from cktune.ops.grouped.problem import GroupedProblem
from cktune.workloads.formats.blas import OTHER_BLOCKS, scale_of

PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), ("batch1", "batch2")),
}
"""What each operator calls A and B."""
CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
GROUPED_PRODUCT = "_grouped_mm"
INT4_PRODUCTS = "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"
HIDDEN_PRODUCT = "it multiplies matrices in its own way, and is not one GEMM."
NOT_DENSE = "sparse and nested tensors are not supported."

_HIDES_PRODUCTS = re.compile(
    r"attention|rnn|gemm|matmul|trilinear$|(?<![a-z])linear(?!1d)|(b|_|add|sp)mm(_|$)|mv_?$"
    r"|conv(?!ert)|fused_moe|fused_experts"
)
_KNOWN_RECIPES = {0, 1, 4, 5}
"""Of `torch.nn.functional.ScalingType`: per tensor, per row, 1x128 and 128x128."""


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str | None
    """In any spelling. None where the source does not say."""

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: str | None) -> "Tensor":
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str | None:
        """In cktune's spelling."""
        return data_type(self.dtype) if self.dtype else None


class Backend(NamedTuple):
    """What the device and PyTorch's settings add to a call's arguments."""

    is_cpu: bool = False
    multiplies_in_tf32: bool = False
    convolves_in_tf32: bool = False


Arguments = Mapping[str, Any]
"""By their names in the operator's schema. One that is left out has its default."""


def is_read(operator: str) -> bool:
    return operator in PRODUCTS or operator in (*CONVOLUTIONS, GROUPED_PRODUCT, *INT4_PRODUCTS)


def may_hide_products(operator: str) -> bool:
    """Whether an operator that is not read has a name like attention's or a custom GEMM's."""
    return bool(_HIDES_PRODUCTS.search(operator))


def read(operator: str, given: Arguments, backend: Backend) -> list[Reading]:
    """A product's result is the argument `out`, or else is contiguous and has `out_dtype`."""
    if operator in CONVOLUTIONS:
        return _convolutions(given, backend)
    if operator in INT4_PRODUCTS:
        return [_int4(given)] if given["self"].size else []
    if operator == GROUPED_PRODUCT:
        return [_grouped(given)] if given["self"].size else []
    a, b = (given[operand] for operand in PRODUCTS[operator])
    return [gemm(operator, given, backend)] if a.size and b.size else []


def gemm(operator: str, given: Arguments, backend: Backend) -> Gemm:
    a, b = (given[operand] for operand in PRODUCTS[operator])
    is_alike = len(a.shape) == len(b.shape) and a.shape[:-2] == b.shape[:-2]
    if not (is_alike and len(a.shape) in (2, 3) and a.shape[-1] == b.shape[-2]):
        raise InputError(f"matrices of {list(a.shape)} and {list(b.shape)} cannot be multiplied.")
    out_dtype = given.get("out_dtype") or ("int32" if operator == "_int_mm" else a.dtype)
    c = given.get("out") or Tensor.contiguous((*a.shape[:-1], b.shape[-1]), out_dtype)
    (a_order, lda, a_step), (b_order, ldb, b_step), (c_order, ldc, c_step) = map(
        _storage, (a, b, c)
    )
    if c_order == "c" and c.shape[-1] > 1:
        raise UnsupportedError("a column-major output is not supported.")
    product = Gemm(
        m=a.shape[-2],
        n=b.shape[-1],
        k=a.shape[-1],
        batch=a.shape[0] if len(a.shape) == 3 else 1,
        dtype=a.type,
        b_dtype=b.type,
        out_dtype=c.type,
        layout=f"{a_order}{b_order}r",
        lda=lda,
        ldb=ldb,
        ldc=ldc if c_order == "r" else None,
        alpha=float(given.get("alpha", 1)),
        compute="tf32" if backend.multiplies_in_tf32 else None,
        batch_stride_a=a_step,
        batch_stride_b=b_step,
        batch_stride_c=c_step,
    )
    if "add" in operator:
        beta = float(given.get("beta", 1))
        is_bias = beta == 1 and _is_one_row(given["self"], product.n)
        product = product._replace(bias=True) if is_bias else product._replace(beta=beta)
    if operator == "_addmm_activation":
        gelu = "gelu" if backend.is_cpu else "fast_gelu"  # A GPU uses its library's.
        product = product._replace(activation=gelu if given.get("use_gelu") else "relu")
    if operator.startswith("_scaled_mm"):
        product = _with_scales(product, given)._replace(
            bias=given.get("bias") is not None,
            ignored="use_fast_accum" if given.get("use_fast_accum") else None,
        )
    return product.checked()


def _is_one_row(addend: Tensor, n: int) -> bool:
    """Inductor expands a bias to the output's shape, with a stride of 0 between rows."""
    is_expanded = addend.shape[1:] == (n,) and addend.strides == (0, 1)
    return addend.shape == (n,) or is_expanded


def _storage(tensor: Tensor) -> tuple[str, int | None, int | None]:
    """Its order, leading dimension and batch stride. PyTorch copies what BLAS cannot read."""
    (rows, columns), (down, across) = tensor.shape[-2:], tensor.strides[-2:]
    step = tensor.strides[0] if len(tensor.shape) == 3 else None
    if across == 1 and (down >= columns or rows == 1):
        return "r", down if rows > 1 else None, step
    if down == 1 and (across >= rows or columns == 1):
        return "c", across if columns > 1 else None, step
    return "r", None, None


def _with_scales(product: Gemm, given: Arguments) -> Gemm:
    """The shapes of the scales tell their kind."""
    if not {*given.get("recipe_a", ()), *given.get("recipe_b", ())} <= _KNOWN_RECIPES:
        raise UnsupportedError(OTHER_BLOCKS)
    a, b = _only_scale(given["scale_a"]), _only_scale(given["scale_b"])
    if (a.size, b.size) == (1, 1):
        return product._replace(scale="tensor")
    if (a.size, b.size) == (product.m, product.n) and a.shape[1:] in ((), (1,)):
        return product._replace(scale="rowwise")
    blocks, column_blocks = ceil_div(product.k, SCALE_BLOCK), ceil_div(product.n, SCALE_BLOCK)
    # cuBLASLt wants B's scales padded to a multiple of four along K.
    b_shapes = (blocks, column_blocks), (round_up(blocks, 4), column_blocks)
    if a.shape == (product.m, blocks) and b.shape in b_shapes:
        a_axis = "m" if a.strides[0] == 1 or 1 in a.shape else "k"
        b_axis = "k" if b.strides[0] == 1 or 1 in b.shape else "n"
        return product._replace(scale="block", scale_order=a_axis + b_axis)
    if a.size not in (1, product.m) or b.size not in (1, product.n):
        raise UnsupportedError(OTHER_BLOCKS)
    kinds = ("tensor" if scale.size == 1 else "rowwise" for scale in (a, b))
    return product._replace(scale=scale_of(*kinds))


def _only_scale(scales: Tensor | list[Tensor]) -> Tensor:
    """Microscaled formats have scales of a narrower type, or of two levels."""
    tensors = scales if isinstance(scales, list) else [scales]
    if len(tensors) != 1 or tensors[0].dtype not in (None, "float", "torch.float32"):
        raise UnsupportedError(OTHER_BLOCKS)
    return tensors[0]


def _int4(given: Arguments) -> Gemm:
    """Its scales are [K/group, N, 2]. Their offsets are floats, and so are no zero points."""
    (m, k), n, dtype = given["self"].shape, given["qScaleAndZeros"].shape[1], given["self"].type
    group_size = given["qGroupSize"]
    return Gemm(m, n, k, 1, dtype, dtype, b_dtype="int4", group_size=group_size).checked()


def _grouped(given: Arguments) -> Reading:
    a, b, offsets = given["self"], given["mat2"], given.get("offs")
    if offsets is None or len(a.shape) != 2 or given.get("bias") is not None:
        raise UnsupportedError("only a grouped GEMM with a 2D A, offsets and no bias is supported.")
    if data_type(given.get("out_dtype") or a.dtype) != a.type:
        raise UnsupportedError("a grouped GEMM's output must have its inputs' type.")
    (m, k), n = a.shape, b.shape[-1]
    (a_order, lda, _), (b_order, ldb, step) = _storage(a), _storage(b)
    layout = f"{a_order}{b_order}r"
    # Of two matrices, the offsets divide K. That is the weight gradient.
    layouts = ("rcr", "rrr") if len(b.shape) == 3 else ("crr",)
    tight = (k if a_order == "r" else m), (n if b_order == "r" else k), k * n
    is_tight = all(own in (None, size) for own, size in zip((lda, ldb, step), tight, strict=True))
    if layout not in layouts or not is_tight:
        raise UnsupportedError("a grouped GEMM with these strides is not supported.")
    problem = GroupedProblem(m, n, k, offsets.size, layout=layout)
    return ProblemReading(problem, None).with_dtype(a.type)


def has_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return strides[1] == 1 and strides[-1] > 1 and shape[-1] > 1


def _convolutions(given: Arguments, backend: Backend) -> list[Reading]:
    x, weight, groups = given["input"], given["weight"], given["groups"]
    if given["transposed"]:
        raise UnsupportedError("transposed convolutions are not supported.")
    axes = len(weight.shape) - 2
    # One number serves every axis.
    stride, dilation, pad = (
        (*given[name], *given[name] * axes)[:axes] for name in ("stride", "dilation", "padding")
    )
    # PyTorch convolves with channels last if either operand is stored that way.
    channels_last = any(has_channels_last(each.shape, each.strides) for each in (x, weight))
    in_tf32 = backend.convolves_in_tf32 and x.type == "fp32"
    convolution = Convolution(
        direction="fwd",
        n=x.shape[0],
        g=groups,
        c=weight.shape[1],
        k=weight.shape[0] // groups,
        input=x.shape[2:],
        filter=weight.shape[2:],
        stride=stride,
        dilation=dilation,
        pad=pad,
        dtype=x.type,
        layout=layout_name(axes, channels_last),
        bias=given.get("bias") is not None,
        ignored="torch.backends.cudnn.allow_tf32" if in_tf32 else None,
    ).checked()
    wanted = [False, *given["output_mask"][:2]] if "output_mask" in given else [True]
    return [convolution._replace(direction=way) for way in itertools.compress(DIRECTIONS, wanted)]
