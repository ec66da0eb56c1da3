"""ckProfiler commands. They are positional and row-major, and each operation has its own codes."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import TypeVar

from cktune.errors import InputError
from cktune.model.cells import BLOCK_SCALED, GROUPED, UnsupportedError, whole
from cktune.ops.conv.problem import layout_name
from cktune.ops.conv.reading import Convolution
from cktune.ops.gemm.reading import Gemm
from cktune.workloads.formats.commands import arguments
from cktune.workloads.readings import WorkloadCall

_Meaning = TypeVar("_Meaning")
_LAYOUTS = ("rrr", "rcr", "crr", "ccr")
_PLAIN = ("fp32", "fp16", "bf16", "int8")
_ALIKE = [(name, name, name) for name in _PLAIN]
_MIXED = [*_ALIKE, ("fp8", "fp16", "fp16"), ("fp16", "fp8", "fp16")]
# The types of A, B and C by code, and the numbers of arguments that it takes.
_GEMMS: dict[str, tuple[Sequence[tuple[str, str, str] | None], tuple[int, ...]]] = {
    "gemm": ([*_ALIKE, ("fp8", "fp8", "fp8")], (12, 14)),
    "gemm_splitk": (_MIXED, (13, 15)),
    "gemm_universal": ([*_MIXED, None, ("fp8", "fp8", "bf16")], (13, 16)),
    "batched_gemm": (_ALIKE, (16,)),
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
    if any(part in name for part in ("blockscale", "ab_scale", "b_scale", "_mx")):
        raise UnsupportedError(BLOCK_SCALED)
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
    types, counts = _GEMMS[name]
    _check_count(numbers, counts)
    dtype, b_dtype, out_dtype = _decoded("data type", numbers[0], types)
    m, n, k = numbers[6:9]
    lda, ldb, ldc, *rest = (None if stride < 0 else stride for stride in numbers[9:15])
    layout = _decoded("layout", numbers[1], _LAYOUTS)
    gemm = Gemm(m, n, k, 1, dtype, out_dtype, layout, lda, ldb, ldc, b_dtype=b_dtype)
    if name == "batched_gemm":
        a, b, c = rest
        gemm = gemm._replace(
            batch=numbers[15], batch_stride_a=a, batch_stride_b=b, batch_stride_c=c
        )
    elif name != "gemm":
        gemm = gemm._replace(split_k=rest[0] or None)
    return gemm.checked()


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


def _decoded(what: str, code: int, meanings: Sequence[_Meaning | None]) -> _Meaning:
    if not 0 <= code < len(meanings) or (meaning := meanings[code]) is None:
        raise UnsupportedError(f"ckProfiler's {what} {code} is not supported for this operation.")
    return meaning
