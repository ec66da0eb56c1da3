"""Which of a ranking's entries a bundle serves, grouped into shapes."""

import statistics
import warnings
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.errors import InputError
from cktune.model.problems import AnyProblem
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


def can_be_served(problem: AnyProblem) -> TypeGuard[Problem]:
    return isinstance(problem, Problem) and not problem.epilogue


def served_shapes(ranking: Ranking) -> dict[ServedShape, list[Problem]]:
    """The tuned problems of each shape. It warns about the entries that are left out."""
    served: list[RankingEntry] = []
    left_out: list[RankingEntry] = []
    shapes: dict[ServedShape, list[Problem]] = {}
    for problem, entry in ranking.entries.items():
        if can_be_served(problem):
            served.append(entry)
            shapes.setdefault(ServedShape.of(problem), []).append(problem)
        else:
            left_out.append(entry)
    if left_out:
        reason = "a bundle serves only GEMMs, and no fused epilogue"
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
