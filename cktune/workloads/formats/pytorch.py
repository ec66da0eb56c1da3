"""Calls of PyTorch's ATen operators. Tensors are row-major, so nothing is swapped."""

import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from cktune.model.cells import BLOCK_SCALED, GROUPED, UnsupportedError, data_type
from cktune.model.reading import Reading
from cktune.model.types import DIRECTIONS
from cktune.ops.conv.problem import layout_name
from cktune.ops.conv.reading import Convolution
from cktune.ops.gemm.reading import Gemm
from cktune.workloads.formats.blas import scale_of

# What each operator calls A and B.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), ("batch1", "batch2")),
}
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_HIDDEN = re.compile(
    r"attention|rnn|gemm|matmul|trilinear$|(?<![a-z])linear(?!1d)|(b|_|add|sp)mm(_|$)|mv_?$|conv(?!ert)"
)


@cache
def is_composite(operator: Any) -> bool:
    """Whether it is only a recipe for calling other operators."""
    import torch

    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and has(name, "CompositeImplicitAutograd") and not has(name, "CPU")


def read(
    operator: Any, arguments: Sequence[Any], options: Mapping[str, Any], result: Any
) -> list[Reading]:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten" or (name not in _PRODUCTS and name not in _CONVOLUTIONS):
        if "grouped_mm" in name:
            raise UnsupportedError(GROUPED)
        if _HIDDEN.search(name):
            raise UnsupportedError("it multiplies matrices in its own way, and is not one GEMM.")
        return []
    names = (argument.name for argument in operator._schema.arguments)
    given = dict(zip(names, arguments, strict=False)) | dict(options)
    if name in _CONVOLUTIONS:
        return _convolutions(given)
    a, b = (given[operand] for operand in _PRODUCTS[name])
    if not all(map(_is_dense, (a, b, result))):
        raise UnsupportedError("sparse and nested tensors are not supported.")
    return [_gemm(name, a, b, result, given)] if a.numel() and b.numel() else []


def _gemm(name: str, a: Any, b: Any, c: Any, given: Mapping[str, Any]) -> Gemm:
    (a_order, lda, a_step), (b_order, ldb, b_step), (c_order, ldc, c_step) = map(
        _storage, (a, b, c)
    )
    if c_order == "c" and c.shape[-1] > 1:
        raise UnsupportedError("a column-major output is not supported.")
    gemm = Gemm(
        m=a.shape[-2],
        n=b.shape[-1],
        k=a.shape[-1],
        batch=a.shape[0] if a.dim() == 3 else 1,
        dtype=data_type(str(a.dtype)),
        b_dtype=data_type(str(b.dtype)),
        out_dtype=data_type(str(c.dtype)),
        layout=f"{a_order}{b_order}r",
        lda=lda,
        ldb=ldb,
        ldc=ldc if c_order == "r" else None,
        alpha=float(given.get("alpha", 1)),
        compute="tf32" if _allows_tf32(a) else None,
        batch_stride_a=a_step,
        batch_stride_b=b_step,
        batch_stride_c=c_step,
    )
    if "add" in name:
        beta = float(given.get("beta", 1))
        is_bias = beta == 1 and given["self"].shape == (gemm.n,)
        gemm = gemm._replace(bias=True) if is_bias else gemm._replace(beta=beta)
    if name == "_addmm_activation":
        gelu = "gelu" if a.device.type == "cpu" else "fast_gelu"  # A GPU uses its library's.
        gemm = gemm._replace(activation=gelu if given.get("use_gelu") else "relu")
    if name.startswith("_scaled_mm"):
        other_work = ["use_fast_accum"] if given.get("use_fast_accum") else []
        if given.get("scale_result") is not None and c.element_size() == 1:
            other_work.append("scale_result")  # It applies only to an 8-bit output.
        gemm = gemm._replace(
            scale=_scale(gemm, given),
            bias=given.get("bias") is not None,
            ignored=" ".join(other_work) or None,
        )
    return gemm.checked()


def _is_dense(tensor: Any) -> bool:
    return str(tensor.layout) == "torch.strided" and not tensor.is_nested


def _storage(tensor: Any) -> tuple[str, int | None, int | None]:
    """Its order, leading dimension and batch stride. PyTorch copies what BLAS cannot read."""
    (rows, columns), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
    step = tensor.stride(0) if tensor.dim() == 3 else None
    if across == 1 and (down >= columns or rows == 1):
        return "r", down if rows > 1 else None, step
    if down == 1 and (across >= rows or columns == 1):
        return "c", across if columns > 1 else None, step
    return "r", None, None


def _allows_tf32(tensor: Any) -> bool:
    """PyTorch refuses to show its older switch once the newer one has been used."""
    import torch

    settings = torch.backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None)
    allowed = precision == "tf32" if precision else settings.allow_tf32
    return bool(allowed and tensor.device.type != "cpu")


def _convolves_in_tf32(x: Any) -> bool:
    """cuDNN may, by default. cktune's convolutions and their baseline are in full fp32."""
    import torch

    if not x.is_cuda or torch.version.hip or x.dtype is not torch.float32:
        return False
    cudnn = torch.backends.cudnn
    precision = getattr(getattr(cudnn, "conv", None), "fp32_precision", None)
    return bool(precision == "tf32" if precision else cudnn.allow_tf32)


def _scale(gemm: Gemm, given: Mapping[str, Any]) -> str | None:
    sizes = []
    for name in ("scale_a", "scale_b"):
        tensors = given[name] if isinstance(given[name], list) else [given[name]]
        if len(tensors) != 1 or str(tensors[0].dtype) != "torch.float32":
            raise UnsupportedError(BLOCK_SCALED)
        sizes.append(tensors[0].numel())
    if sizes == [gemm.m, gemm.n] and sizes != [1, 1]:
        return "rowwise"
    if sizes[0] not in (1, gemm.m) or sizes[1] not in (1, gemm.n):
        raise UnsupportedError(BLOCK_SCALED)
    return scale_of(*("tensor" if size == 1 else "rowwise" for size in sizes))


def is_channels_last(x: Any, weight: Any) -> bool:
    """PyTorch convolves with channels last if either operand is stored that way."""
    return any(t.stride(1) == 1 and t.stride(-1) > 1 and t.shape[-1] > 1 for t in (x, weight))


def _convolutions(given: Mapping[str, Any]) -> list[Reading]:
    x, weight, groups = given["input"], given["weight"], given["groups"]
    if given["transposed"]:
        raise UnsupportedError("transposed convolutions are not supported.")
    axes = weight.dim() - 2
    # One number serves every axis.
    stride, dilation, pad = (
        (*given[name], *given[name] * axes)[:axes] for name in ("stride", "dilation", "padding")
    )
    convolution = Convolution(
        direction="fwd",
        n=x.shape[0],
        g=groups,
        c=weight.shape[1],
        k=weight.shape[0] // groups,
        input=tuple(x.shape[2:]),
        filter=tuple(weight.shape[2:]),
        stride=stride,
        dilation=dilation,
        pad=pad,
        dtype=data_type(str(x.dtype)),
        layout=layout_name(axes, is_channels_last(x, weight)),
        bias=given.get("bias") is not None,
        ignored="torch.backends.cudnn.allow_tf32" if _convolves_in_tf32(x) else None,
    ).checked()
    wanted = [False, *given["output_mask"][:2]] if "output_mask" in given else [True]
    return [convolution._replace(direction=way) for way in itertools.compress(DIRECTIONS, wanted)]
