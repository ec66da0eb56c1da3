"""The kernels that a shape needs, and the order in which the dispatcher would try them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from cktune.dispatch.preference import MEASURED, Tier
from cktune.dispatch.ranking import Ranking, shipped_ranking
from cktune.dispatch.selection import Selector, why_unfit
from cktune.export.bundle.shapes import AnyShape, has_named_operands, shape_of
from cktune.export.bundle.symbols import Formulas
from cktune.export.bundle.tracing import Plans, Tracer, geometric_sizes
from cktune.kernels.kernel import Kernel
from cktune.kernels.registry import Registry
from cktune.model.plan import ALIGNED, Alignments
from cktune.model.problems import AnyProblem
from cktune.model.source import Source

_LARGEST_SAMPLED_M = 1 << 22  # With more rows, only the thinnest operands fit in a device.


class Build(NamedTuple):
    """A kernel's source for some shape, which compiles to one of the bundle's code objects."""

    kernel: Kernel
    source: Source


class Choices(NamedTuple):
    shape: AnyShape
    tuned: Sequence[AnyProblem]
    plans: dict[Kernel, Plans]
    measured: dict[AnyProblem, list[str]]
    """The whole order, for the problems that a ranking lists."""
    tiers: list[Tier]
    """The order for every other problem of the shape, which the C++ library evaluates."""
    ranges: list[tuple[int, list[str]]]
    """In place of the tiers where operands go by name, since a family may estimate those problems'
    times in Python: the last M of each range, and its picks for aligned and misaligned operands."""

    @property
    def builds(self) -> list[Build]:
        pairs = (
            (kernel, x) for kernel, plans in self.plans.items() for x in plans.sources.values()
        )
        return [Build(*pair) for pair in dict.fromkeys(pairs)]


class Chooser:
    """Finds the kernels that the dispatcher would pick on the ranking's device, with no library."""

    def __init__(self, ranking: Ranking, registry: Registry, every_m: int) -> None:
        self.formulas, self._ranking = Formulas(), ranking
        self._shipped = shipped_ranking(ranking.device.arch)
        self._selector = Selector(registry, ranking.device.arch, closed=False, model=ranking.device)
        self._sizes = sorted({*range(1, every_m + 1), *geometric_sizes(_LARGEST_SAMPLED_M, 12)})

    def choices(self, shape: AnyShape, tuned: Sequence[AnyProblem]) -> Choices:
        shipped = self._shipped.problems if self._shipped else []
        listed = [*shipped, *self._ranking.faulty]
        alike = [p for p in listed if shape_of(p) == shape]
        measured = list(dict.fromkeys([*tuned, *alike]))
        plans, picks = self._needed(shape, tuned, measured)
        ids = {kernel.id for kernel in plans}
        orders = {
            problem: list(dict.fromkeys(k.id for k in self._offered(problem) if k.id in ids))
            for problem in measured
        }
        if has_named_operands(shape):
            by_picks = groupby(sorted(picks), picks.__getitem__)
            ranges = [(max(sizes), names) for names, sizes in by_picks]
            return Choices(shape, tuned, plans, orders, [], ranges)
        tiers = self._selector.preference.tiers(shape.smallest, self._ranking)
        for_any_m = [tier for tier in tiers if tier.source not in MEASURED]
        return Choices(shape, tuned, plans, orders, for_any_m, [])

    def _needed(
        self, shape: AnyShape, tuned: Sequence[AnyProblem], measured: Sequence[AnyProblem]
    ) -> tuple[dict[Kernel, Plans], dict[int, list[str]]]:
        """The kernels, and the ids that are picked at each M that was tried."""
        # With another alpha or beta, a measured M has no entry and may get another kernel.
        scaled = [shape.at(problem.load, 1.0, 1.0) for problem in measured]
        sizes = [*self._sizes, *(problem.load for problem in measured)]
        tracer = Tracer(self.formulas, shape, tuned, sizes)
        traced: dict[Kernel, Plans] = {}
        needed: dict[Kernel, Plans] = {}
        picks: dict[int, list[str]] = {}
        only_aligned: set[Kernel] = set()

        def runs(kernel: Kernel, problem: AnyProblem, alignments: Alignments) -> bool:
            if kernel not in traced:
                if alignments != ALIGNED and kernel in only_aligned:
                    return False
                if why_unfit(kernel, problem, alignments):
                    # Where no kernel takes misaligned operands, every one is asked at every M.
                    if alignments != ALIGNED and kernel.supports(problem):
                        only_aligned.add(kernel)
                    return False
                traced[kernel] = tracer.plans(kernel)
            return tracer.runs(traced[kernel], problem, alignments)

        for problem in filter(AnyProblem.is_valid, [*tuned, *map(shape.at, sizes)]):
            unserved = [ALIGNED, tracer.misaligned]
            picked = picks[problem.load] = []
            for kernel in self._offered(problem):
                if served := [each for each in unserved if runs(kernel, problem, each)]:
                    needed[kernel] = traced[kernel]
                    picked.append(kernel.id)
                    if not (unserved := [each for each in unserved if each not in served]):
                        break
        for problem in scaled:
            able = (kernel for kernel in self._offered(problem) if kernel.supports(problem))
            if (first := next(able, None)) and runs(first, problem, ALIGNED):
                needed[first] = traced[first]
        return needed, picks

    def _offered(self, problem: AnyProblem) -> Iterator[Kernel]:
        for offer in self._selector.preference.offers(problem, self._ranking):
            kernel = self._selector.find(offer.name)
            if isinstance(kernel, Kernel) and not kernel._family.needs_python:
                yield kernel
