"""The kernels that a shape needs, and the order in which the dispatcher would try them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import NamedTuple, cast

from cktune.dispatch.heuristic import Correction, Library, Model
from cktune.dispatch.ranking import Ranking, shipped_ranking
from cktune.dispatch.selection import Selector, _analytic, _obstacle
from cktune.export.bundle.shapes import ServedShape
from cktune.export.bundle.symbols import Formulas
from cktune.export.bundle.tracing import Plans, Tracer, ladder
from cktune.kernels.kernel import Kernel
from cktune.kernels.registry import Registry
from cktune.model.plan import ALIGNED, Alignments
from cktune.model.problem_base import Variant
from cktune.ops.gemm.problem import Problem
from cktune.runtime.device import Device

_LARGEST_SAMPLED_M = 1 << 22  # With more rows, only the thinnest operands fit in a device.


class Tier(NamedTuple):
    """Kernels that are tried before the next tier's: in a model's order, or else as listed."""

    ids: list[str]
    library: Library | None = None
    """With a kernel for each id, though it may have another type's name for it."""
    correction: Correction | None = None


class Choices(NamedTuple):
    shape: ServedShape
    tuned: Sequence[Problem]
    plans: dict[Kernel, Plans]
    measured: dict[Problem, list[str]]
    """The whole order, for the problems that a ranking lists."""
    tiers: list[Tier]


class Chooser:
    """Selects as `Dispatcher.from_ranking` does on the ranking's device, less the vendor."""

    def __init__(self, ranking: Ranking, registry: Registry, every_m: int) -> None:
        self.formulas, self._ranking = Formulas(), ranking
        self._shipped = shipped_ranking(ranking.device.arch)
        device = cast(Device, SimpleNamespace(model=ranking.device))  # Only its model is read.
        self._selector = Selector(registry, ranking.device.arch, device, closed=False)
        self._sizes = sorted({*range(1, every_m + 1), *ladder(_LARGEST_SAMPLED_M, 12)})

    def choices(self, shape: ServedShape, tuned: Sequence[Problem]) -> Choices:
        shipped = self._shipped.problems if self._shipped else []
        alike = [p for p in shipped if isinstance(p, Problem) and ServedShape.of(p) == shape]
        guarded = [
            p for p in self._ranking.faulty if isinstance(p, Problem) and ServedShape.of(p) == shape
        ]
        measured = list(dict.fromkeys([*tuned, *alike, *guarded]))
        plans = self._needed(shape, tuned, measured)
        ids = {kernel.id for kernel in plans}
        orders = {
            problem: list(dict.fromkeys(k.id for k in self._offered(problem) if k.id in ids))
            for problem in measured
        }
        return Choices(shape, tuned, plans, orders, list(self._tiers(shape)))

    def _needed(
        self, shape: ServedShape, tuned: Sequence[Problem], measured: Sequence[Problem]
    ) -> dict[Kernel, Plans]:
        # A measured problem's winner hides what the same M gets with other scalars.
        scaled = [shape.at(problem.m, 1.0, 1.0) for problem in measured]
        sizes = [*self._sizes, *(problem.m for problem in measured)]
        tracer = Tracer(self.formulas, shape, tuned, sizes)
        traced: dict[Kernel, Plans] = {}
        needed: dict[Kernel, Plans] = {}

        def runs(kernel: Kernel, problem: Problem, alignments: Alignments) -> bool:
            if kernel not in traced:
                if _obstacle(kernel, problem, alignments):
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
        for offer in self._selector._offers(problem, self._ranking, True):
            if isinstance(kernel := self._selector.find(offer.name), Kernel):
                yield kernel

    def _tiers(self, shape: ServedShape) -> Iterator[Tier]:
        variant, device = shape.smallest.variant, self._ranking.device
        models = {
            ("model", False): self._ranking.model,
            ("model", True): self._shipped and self._shipped.model,
            ("analytic", True): _analytic(device.arch, variant, device.compute_units),
        }
        offers = self._selector._offers(shape.smallest, self._ranking, True)
        for origin, group in groupby(offers, lambda offer: (offer.source, offer.shipped)):
            if model := models.get(origin):
                yield _modelled(model, variant, device.compute_units)
            elif origin[0] not in ("exact", "transferred"):
                yield Tier([offer.name for offer in group])


def _modelled(model: Model, variant: Variant, units: int) -> Tier:
    library, rename = model.library_for(variant)
    assert library
    here = Library(library.machine._replace(units=units), library.ids, model.stored_traits(library))
    return Tier([name.replace(*rename, 1) for name in library.ids], here, model.correction)
