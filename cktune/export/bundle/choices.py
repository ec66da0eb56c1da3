"""The kernels that a shape needs, and the order in which the dispatcher would try them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cktune.dispatch.preference import MEASURED, Tier
from cktune.dispatch.ranking import Ranking, shipped_ranking
from cktune.dispatch.selection import Selector, why_unfit
from cktune.export.bundle.shapes import ServedShape, can_be_served
from cktune.export.bundle.symbols import Formulas
from cktune.export.bundle.tracing import Plans, Tracer, geometric_sizes
from cktune.kernels.kernel import Kernel
from cktune.kernels.registry import Registry
from cktune.model.plan import ALIGNED, Alignments
from cktune.ops.gemm.problem import Problem

_LARGEST_SAMPLED_M = 1 << 22  # With more rows, only the thinnest operands fit in a device.


class Choices(NamedTuple):
    shape: ServedShape
    tuned: Sequence[Problem]
    plans: dict[Kernel, Plans]
    measured: dict[Problem, list[str]]
    """The whole order, for the problems that a ranking lists."""
    tiers: list[Tier]
    """The order for every other problem of the shape, which the C++ library evaluates."""


class Chooser:
    """Finds the kernels that the dispatcher would pick on the ranking's device, with no library."""

    def __init__(self, ranking: Ranking, registry: Registry, every_m: int) -> None:
        self.formulas, self._ranking = Formulas(), ranking
        self._shipped = shipped_ranking(ranking.device.arch)
        self._selector = Selector(registry, ranking.device.arch, closed=False, model=ranking.device)
        self._sizes = sorted({*range(1, every_m + 1), *geometric_sizes(_LARGEST_SAMPLED_M, 12)})

    def choices(self, shape: ServedShape, tuned: Sequence[Problem]) -> Choices:
        shipped = self._shipped.problems if self._shipped else []
        listed = [*shipped, *self._ranking.faulty]
        alike = [p for p in listed if can_be_served(p) and ServedShape.of(p) == shape]
        measured = list(dict.fromkeys([*tuned, *alike]))
        plans = self._needed(shape, tuned, measured)
        ids = {kernel.id for kernel in plans}
        orders = {
            problem: list(dict.fromkeys(k.id for k in self._offered(problem) if k.id in ids))
            for problem in measured
        }
        tiers = self._selector.preference.tiers(shape.smallest, self._ranking)
        for_any_m = [tier for tier in tiers if tier.source not in MEASURED]
        return Choices(shape, tuned, plans, orders, for_any_m)

    def _needed(
        self, shape: ServedShape, tuned: Sequence[Problem], measured: Sequence[Problem]
    ) -> dict[Kernel, Plans]:
        # With another alpha or beta, a measured M has no entry and may get another kernel.
        scaled = [shape.at(problem.m, 1.0, 1.0) for problem in measured]
        sizes = [*self._sizes, *(problem.m for problem in measured)]
        tracer = Tracer(self.formulas, shape, tuned, sizes)
        traced: dict[Kernel, Plans] = {}
        needed: dict[Kernel, Plans] = {}

        def runs(kernel: Kernel, problem: Problem, alignments: Alignments) -> bool:
            if kernel not in traced:
                if why_unfit(kernel, problem, alignments):
                    return False
                traced[kernel] = tracer.plans(kernel)
            return tracer.runs(traced[kernel], problem, alignments)

        for problem in filter(Problem.is_valid, [*tuned, *map(shape.at, sizes)]):
            unserved = [ALIGNED, tracer.misaligned]
            for kernel in self._offered(problem):
                if served := [each for each in unserved if runs(kernel, problem, each)]:
                    needed[kernel] = traced[kernel]
                    if not (unserved := [each for each in unserved if each not in served]):
                        break
        for problem in scaled:
            able = (kernel for kernel in self._offered(problem) if kernel.supports(problem))
            if (first := next(able, None)) and runs(first, problem, ALIGNED):
                needed[first] = traced[first]
        return needed

    def _offered(self, problem: Problem) -> Iterator[Kernel]:
        for offer in self._selector.preference.offers(problem, self._ranking):
            kernel = self._selector.find(offer.name)
            if isinstance(kernel, Kernel) and not kernel._family.needs_python:
                yield kernel
