"""ckProfiler commands. They are positional and row-major, and each operation has its own codes."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from cktune.errors import InputError
from cktune.model.cells import GROUPED, UnsupportedError, whole
from cktune.ops.conv.problem import layout_name
from cktune.ops.conv.reading import Convolution
from cktune.ops.gemm.reading import Gemm
from cktune.workloads.formats.blas import OTHER_BLOCKS
from cktune.workloads.formats.commands import arguments
from cktune.workloads.readings import WorkloadCall

_Meaning = TypeVar("_Meaning")
_LAYOUTS = ("rrr", "rcr", "crr", "ccr")
_PLAIN = ("fp32", "fp16", "bf16", "int8")
_Types = tuple[str, str, str]
_ALIKE = {code: (name, name, name) for code, name in enumerate(_PLAIN)}
_MIXED = _ALIKE | {4: ("fp8", "fp16", "fp16"), 5: ("fp16", "fp8", "fp16")}
_FP8_TO_BF16 = "fp8", "fp8", "bf16"
_UNIVERSAL = _MIXED | {7: _FP8_TO_BF16}
_PRESHUFFLED = {0: ("fp8", "fp8", "fp16"), 1: _FP8_TO_BF16}
_STRIDES = "lda", "ldb", "ldc"
_SPLIT = *_STRIDES, "split_k"
_BATCHED = *_STRIDES, "batch_stride_a", "batch_stride_b", "batch_stride_c", "batch"
_ROW_SCALED = "lda", "ldb", "ld_d0", "ld_d1", "ldc", "split_k"
_INT4_GROUPS = 64, 128
_ROWS_BY_BLOCKS = 1
"""The code for scales of 1x128 on A and 128x128 on B."""


class _GemmOperation(NamedTuple):
    types: Mapping[int, _Types]
    """Of A, B and C, by code."""
    counts: tuple[int, ...]
    """How many arguments it may have."""
    after_sizes: tuple[str, ...]
    """The arguments that follow M, N and K."""
    scale: str | None = None
    is_preshuffled: bool = False
    layouts: tuple[str, ...] = _LAYOUTS
    has_block_code: bool = False
    """Whether the size of a scale's block follows the layout."""


_WITH_PRESHUFFLED_ROWS = _GemmOperation(
    _PRESHUFFLED, (14, 18), _ROW_SCALED, "rowwise", is_preshuffled=True, layouts=("rcr",)
)
_WITH_BLOCKS = _GemmOperation(
    {7: _FP8_TO_BF16}, (13, 14, 16, 17), _STRIDES, "block", has_block_code=True
)
_GEMMS = {
    "gemm": _GemmOperation(_ALIKE | {4: ("fp8", "fp8", "fp8")}, (12, 14), _STRIDES),
    "gemm_splitk": _GemmOperation(_MIXED, (13, 15), _SPLIT),
    "gemm_universal": _GemmOperation(_UNIVERSAL, (13, 16), _SPLIT),
    "gemm_universal_streamk": _GemmOperation(_UNIVERSAL, (14, 17), _STRIDES),
    "gemm_universal_reduce": _GemmOperation({0: _ALIKE[2]}, (13, 16), _SPLIT),
    # Its help lists the two types in the other order than its code does.
    "gemm_universal_preshuffle": _GemmOperation(
        _PRESHUFFLED, (13, 16), _SPLIT, is_preshuffled=True
    ),
    "gemm_universal_batched": _GemmOperation(
        {0: _ALIKE[2], 1: _FP8_TO_BF16}, (16, 17, 19, 20), _BATCHED
    ),
    "batched_gemm": _GemmOperation(_ALIKE, (16,), _BATCHED),
    "gemm_multiply_multiply": _GemmOperation(
        {7: _FP8_TO_BF16, 8: ("int8", "int8", "bf16")}, (14, 18), _ROW_SCALED, "rowwise"
    ),
    "gemm_multiply_multiply_weight_preshuffle": _WITH_PRESHUFFLED_ROWS,
    "gemm_ab_scale": _WITH_BLOCKS,
    "gemm_blockscale_wp": _WITH_BLOCKS._replace(is_preshuffled=True),
    "gemm_b_scale": _GemmOperation(
        {8: ("fp16", "int4", "fp16")}, (14, 17), _SPLIT, has_block_code=True
    ),
}
# By code: whether channels come last, whether groups come first, and whether the filter's are last.
_TENSORS = [(True, True, True), (True, False, True), (False, False, True), (False, False, False)]
# The types and the layouts by code, and where the number of spatial axes stands.
_CONVOLUTIONS: dict[str, tuple[Sequence[str | None], Sequence[tuple[bool, bool, bool]], int]] = {
    "fwd": ((*_PLAIN, "fp8", None, None, None, "tf32"), _TENSORS, 7),
    "bwd_data": (("fp32", "fp16", "bf16", "tf32"), _TENSORS, 6),
    "bwd_weight": (
        ("fp32", "fp16", "bf16", None, "int8", "bf16", "tf32"),
        [(False, True, False), *_TENSORS],
        6,
    ),
}
_FP32_WEIGHT_GRADIENT = 2
"""In this code of bwd_weight, only x and dy are bf16."""
# The operations for CK Tile's kernels take the same arguments.
_CONVOLUTION = re.compile(r"grouped_conv_(fwd|bwd_data|bwd_weight)(?:_tile)?")


def read(command: str) -> list[WorkloadCall]:
    name, *words = arguments(command.lower()) or [""]
    convolution = _CONVOLUTION.fullmatch(name)
    if name.startswith("grouped_gemm") or "moe" in name:
        raise UnsupportedError(GROUPED)
    if name == "gemm_mx":
        raise UnsupportedError(f"gemm_mx has a scale for each 32 elements, and {OTHER_BLOCKS}")
    if name not in _GEMMS and not convolution:
        raise UnsupportedError(f"ckProfiler's operation {name!r} is not supported.")
    # Options such as --instance follow the numbers, and only choose among CK's kernels.
    words = list(takewhile(lambda word: not word.startswith("--"), words))
    if convolution and words[-1:] == ["all"]:  # It tries every split of K.
        words[-1] = "-1"
    numbers = [whole(f"argument {place}", word) for place, word in enumerate(words, start=2)]
    return [
        WorkloadCall(_convolution(convolution[1], numbers) if convolution else _gemm(name, numbers))
    ]


def _gemm(name: str, numbers: list[int]) -> Gemm:
    operation = _GEMMS[name]
    _check_count(numbers, operation.counts)
    dtype, b_dtype, out_dtype = _decoded("data type", numbers[0], operation.types)
    layout = _decoded("layout", numbers[1], operation.layouts)
    m, n, k, *rest = numbers[7 if operation.has_block_code else 6 :]
    # A negative stride stands for a tight one.
    stated: dict[str, Any] = {
        field: None if number < 0 and field != "batch" else number
        for field, number in zip(operation.after_sizes, rest, strict=False)
    }
    if (stated.pop("ld_d0", 0), stated.pop("ld_d1", 0)) != (0, 0):
        raise UnsupportedError("D0 and D1 are whole matrices. Only strides of 0 make them scales.")
    stated["split_k"] = stated.get("split_k") or None
    if b_dtype == "int4":
        stated["group_size"] = _decoded("scale block", numbers[2], _INT4_GROUPS)
    elif operation.scale == "block":
        if numbers[2] != _ROWS_BY_BLOCKS:
            raise UnsupportedError(OTHER_BLOCKS)
        stated["scale_order"] = "mk" if operation.is_preshuffled else "kk"
    gemm = Gemm(m, n, k, dtype=dtype, b_dtype=b_dtype, out_dtype=out_dtype, layout=layout, **stated)
    return gemm._replace(
        scale=operation.scale, b_preshuffled=operation.is_preshuffled or None
    ).checked()


def _convolution(direction: str, numbers: list[int]) -> Convolution:
    types, layouts, place = _CONVOLUTIONS[direction]
    axes = next(iter(numbers[place:]), 0)
    if not 1 <= axes <= 3:
        raise InputError(f"argument {place + 2} must be the number of spatial axes, from 1 to 3.")
    start = place + 5
    end = start + 6 * axes
    _check_count(numbers, (end,) if direction == "fwd" else (end, end + 1))  # Then a split of K.
    g, n, k, c = numbers[place + 1 : start]
    taps, size, stride, dilation, left, right = (
        tuple(numbers[at : at + axes]) for at in range(start, end, axes)
    )
    is_mixed = direction == "bwd_weight" and numbers[0] == _FP32_WEIGHT_GRADIENT
    channels_last, groups_first, filter_last = _decoded("layout", numbers[1], layouts)
    groups = "G" if groups_first and g > 1 else ""
    return Convolution(
        direction=direction,
        n=n,
        g=g,
        c=c,
        k=k,
        input=size,
        filter=taps,
        stride=stride,
        dilation=dilation,
        pad=left,
        dtype=_decoded("data type", numbers[0], types),
        layout=groups + layout_name(axes, channels_last),
        filter_layout=None if filter_last == channels_last else layout_name(axes, True),
        pad_right=right,
        ignored="an fp32 weight gradient" if is_mixed else None,
    ).checked()


def _check_count(numbers: list[int], counts: tuple[int, ...]) -> None:
    if len(numbers) not in counts:
        wanted = " or ".join(map(str, counts))
        raise InputError(f"it has {len(numbers)} numbers, and this operation takes {wanted}.")


def _decoded(
    what: str, code: int, meanings: Sequence[_Meaning | None] | Mapping[int, _Meaning]
) -> _Meaning:
    by_code = meanings if isinstance(meanings, Mapping) else dict(enumerate(meanings))
    if (meaning := by_code.get(code)) is None:
        raise UnsupportedError(f"ckProfiler's {what} {code} is not supported for this operation.")
    return meaning
