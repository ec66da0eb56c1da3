"""Which of a ranking's entries a bundle serves, grouped into shapes."""

import statistics
import warnings
from dataclasses import dataclass, replace
from typing import Any

from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.errors import InputError
from cktune.model.problems import AnyProblem
from cktune.model.routed_problem import RoutedProblem
from cktune.ops.gemm.problem import Problem
from cktune.report.escaping import printable

_MOST_NAMED = 3


@dataclass(frozen=True)
class ServedShape:
    """The problems that differ only in M, alpha and beta."""

    smallest: Problem
    """The one with an M of 1, an alpha of 1 and a beta of 0."""
    lda_is_m: bool

    @classmethod
    def of(cls, problem: Problem) -> "ServedShape":
        lda_is_m = not problem.layout.a_row_major and problem.lda == problem.m
        return cls(cls(problem, lda_is_m).at(1), lda_is_m)

    def fields(self, m: Any, alpha: Any, beta: Any) -> dict[str, Any]:
        return {"m": m, "alpha": alpha, "beta": beta} | ({"lda": m} if self.lda_is_m else {})

    def at(self, m: int, alpha: float = 1.0, beta: float = 0.0) -> Problem:
        return replace(self.smallest, **self.fields(m, alpha, beta))

    def __str__(self) -> str:
        return "M" + str(self.smallest).removeprefix("1")


@dataclass(frozen=True)
class RoutedShape:
    """The expert layers or grouped GEMMs that differ only in their load, which stands for M."""

    smallest: RoutedProblem

    def fields(self, m: Any, alpha: Any, beta: Any) -> dict[str, Any]:
        return {self.smallest.load_name: m}

    def at(self, m: int, alpha: float = 1.0, beta: float = 0.0) -> RoutedProblem:
        return self.smallest.with_load(m)

    def __str__(self) -> str:
        return self.smallest.without_load


AnyShape = ServedShape | RoutedShape


def shape_of(problem: AnyProblem) -> AnyShape | None:
    """None for a problem that no bundle serves."""
    if isinstance(problem, RoutedProblem):
        return RoutedShape(problem.with_load(1))
    return (
        ServedShape.of(problem) if isinstance(problem, Problem) and not problem.epilogue else None
    )


def has_named_operands(shape: AnyShape) -> bool:
    """Whether the C++ library takes its problems in `call`. It takes plain GEMMs in `run`."""
    return shape.smallest.format_version > 1


def scalars_of(problem: AnyProblem) -> tuple[float, float]:
    """Alpha and beta."""
    return (problem.alpha, problem.beta) if isinstance(problem, Problem) else (1.0, 0.0)


def served_shapes(ranking: Ranking) -> dict[AnyShape, list[AnyProblem]]:
    """The tuned problems of each shape. It warns about the entries that are left out."""
    served: list[RankingEntry] = []
    left_out: list[RankingEntry] = []
    shapes: dict[AnyShape, list[AnyProblem]] = {}
    for problem, entry in ranking.entries.items():
        if shape := shape_of(problem):
            served.append(entry)
            shapes.setdefault(shape, []).append(problem)
        else:
            left_out.append(entry)
    if left_out:
        reason = (
            "a bundle serves only GEMMs with no fused epilogue, grouped GEMMs and expert layers"
        )
        warnings.warn(f"Leaving out {_named(left_out)}: {reason}.", stacklevel=1)
    if not served:
        raise InputError("The ranking has no entry that a bundle serves. Run `cktune tune` first.")
    if slower := [entry for entry in served if entry.leading_library]:
        warnings.warn(
            f"A vendor library was the fastest on {_named(slower)}. A bundle calls no library, "
            f"and runs the next kernel{_cost(slower)}.",
            stacklevel=1,
        )
    return shapes


def _cost(entries: list[RankingEntry]) -> str:
    """What doing without the libraries costs on these entries, where they have both times."""
    ratios = []
    for entry in entries:
        library_us = next(iter(entry.times_us.values()))
        kernel_us = next(iter(entry.without_libraries.values()), 0.0)
        if library_us and kernel_us:
            ratios.append(kernel_us / library_us)
    if not ratios:
        return ""
    mean, worst = statistics.geometric_mean(ratios), max(ratios)
    return f", which takes {mean:.2f} times as long there ({worst:.2f} at worst)"


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return printable(", ".join(names[:_MOST_NAMED]) + more)


def _named(entries: list[RankingEntry]) -> str:
    return listed([entry.name for entry in entries])
