"""The cases on which kernels usually break, made by disturbing one problem at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from cktune.kernels.kernel import Kernel
from cktune.model.plan import round_up
from cktune.model.problem_base import Variant
from cktune.model.problems import AnyProblem
from cktune.model.types import Op
from cktune.model.workload import Conditions, NamedProblem
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.elementwise.problem import ElementwiseProblem
from cktune.ops.gemm.problem import Problem, gemm_of

_SIDE = 256  # A multiple of nearly every tile, so that a kernel declines only what is disturbed.
_DEEP_K = 16384
_REPEATS = 50


def plain_problems(kernels: Iterable[Kernel]) -> list[AnyProblem]:
    """One for each operation."""
    return [_plain(variant) for variant in dict.fromkeys(k.variant for k in kernels)]


def _plain(variant: Variant) -> AnyProblem:
    if variant.layout.op is Op.GEMM:
        return gemm_of(variant, _SIDE, _SIDE, _SIDE)
    if variant.layout.op is Op.ELEMENTWISE:
        return ElementwiseProblem("a * bias + b", (_SIDE, _SIDE), variant.dtype)
    size = (4, 8, 16)[-variant.layout.rank :]
    return ConvProblem(2, 64, 64, size, 3, pad=1, direction=variant.direction, dtype=variant.dtype)


def edge_cases(problems: Sequence[AnyProblem]) -> dict[Conditions, list[NamedProblem]]:
    cases: dict[Conditions, dict[AnyProblem, NamedProblem]] = {}
    for base in problems:
        for name, problem, conditions in _disturbed(base):
            if problem.is_valid():
                cases.setdefault(conditions, {}).setdefault(problem, NamedProblem(name, problem))
    return {conditions: list(found.values()) for conditions, found in cases.items()}


def _disturbed(base: AnyProblem) -> Iterator[tuple[str, AnyProblem, Conditions]]:
    yield "plain", base, Conditions()
    if isinstance(base, ElementwiseProblem):
        ragged = replace(base, shape=tuple(size + 3 for size in base.shape))
        yield "ragged", ragged, Conditions()
    else:
        variants = _gemms(base) if isinstance(base, Problem) else _convolutions(base)
        yield from ((name, problem, Conditions()) for name, problem in variants)
    yield "misaligned", base, Conditions(offset=1)
    yield "repeated", base, Conditions(repeats=_REPEATS)


def _convolutions(base: ConvProblem) -> Iterator[tuple[str, AnyProblem]]:
    rank = len(base.input)
    changes: dict[str, dict[str, Any]] = {
        "ragged input": {"input": [size + 3 for size in base.input]},
        "odd channels": {"c": base.c + 3, "k": base.k + 1},
        "ragged channels, aligned": {"c": base.c + 8, "k": base.k + 24},
        "unequal pads": {"pad": range(rank), "pad_right": range(rank + 1, 1, -1)},
        "strided": {"stride": 2},
        "stride above the filter": {"stride": max(base.filter) + 1},
        "dilated": {"dilation": 2, "pad": base.filter, "pad_right": base.filter},
        "grouped": {"g": 3 * base.g},
        "depthwise": {"g": 24, "c": 1, "k": 1},
        "channels first": {"layout": "channels_first"},
    }
    return ((name, replace(base, **fields)) for name, fields in changes.items())


def _gemms(base: Problem) -> Iterator[tuple[str, AnyProblem]]:
    def changed(**changes: Any) -> Problem:
        kept = {name: value for name, value in vars(base).items() if not name.startswith("ld")}
        return Problem(**kept | changes)

    m, n, k = base.m, base.n, base.k
    for name, size in (("m", m), ("n", n), ("k", k)):
        yield f"ragged {name}", changed(**{name: size + 3})
        yield f"ragged {name}, aligned", changed(**{name: size + 16})
        yield f"{name} of 1", changed(**{name: 1})
    yield "ragged all", changed(m=m // 2 + 2, n=n // 4 + 6, k=7)
    for name, excess in (("padded", 16), ("padded, odd", 1)):
        lds = {f"ld{matrix.name.lower()}": matrix.inner + excess for matrix in base.operands}
        yield name, changed(**lds)
    yield "scaled", changed(alpha=2, beta=-1)
    yield "batched", changed(batch=3)
    yield "broadcast", changed(batch=3, broadcast="b")
    yield "scaled by row", changed(m=m + 3, n=n + 16, scale="row")
    yield "deep", changed(k=round_up(_DEEP_K, k))
