"""Traced plans against the families' own, with no compiler."""

import dataclasses
import math
import random

import pytest

from cktune import InputError, Kernel, KernelKeyBuilder, Problem, Registry
from cktune.dispatch.ranking import Ranking, shipped_ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.dispatch.selection import Selector
from cktune.export.bundle.choices import Chooser
from cktune.export.bundle.contents import _check_known
from cktune.export.bundle.shapes import ServedShape, served_shapes
from cktune.export.bundle.symbols import Evaluation, Formulas, Symbol
from cktune.export.bundle.tracing import PlanVariables, Tracer
from cktune.kernels.key import KernelKey
from cktune.model.arch import DeviceModel
from cktune.model.plan import ALIGNED, Launch, LaunchPlan, Pointer, float32, int32
from tests.support import RELEASED, cpu_kernel


def evaluated(value, values):
    if isinstance(value, Symbol):
        return values[value.index]
    if isinstance(value, tuple):
        return tuple(evaluated(item, values) for item in value)
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: evaluated(x, values) for name, x in vars(value).items()})
    return value


class Traced:
    def __init__(self, kernel, problem):
        self.kernel, self.shape, self.formulas = kernel, ServedShape.of(problem), Formulas()
        self.plans = Tracer(self.formulas, self.shape, [problem], ()).plans(kernel)

    def outcome(self, m, alpha=1.0, beta=0.0, alignments=ALIGNED):
        """As a bundle finds it. None where there is no case."""
        values = Evaluation(self.formulas, m, alpha, beta)
        for guards, outcome in self.plans.cases[alignments]:
            if all(values[formula] == holds for formula, holds in guards):
                return evaluated(outcome, values)
        return None

    def assert_agrees(self, points):
        for point in points:
            problem = self.shape.at(*point)
            for alignments in self.plans.cases:
                found = self.outcome(*point, alignments)
                plan = self.kernel.supports(problem) and self.kernel.plan(problem, alignments)
                if plan and plan.alignment <= min(alignments):
                    assert found == plan, problem
                else:
                    assert isinstance(found, str), problem


def random_points(count, seed):
    draw = random.Random(seed)
    sizes = (draw.randint(1, (1 << draw.randint(1, 31)) - 1) for _ in range(count))
    return [(m, draw.uniform(-2, 2), draw.choice([0.0, draw.random()])) for m in sizes]


def test_tuned_hopper_kernels_are_traced_for_any_m_alpha_and_beta():
    ranking = Ranking.load(RELEASED / "h100.json")
    one_of_each = {ServedShape.of(p): p for p in ranking.problems if isinstance(p, Problem)}
    for seed, problem in enumerate(one_of_each.values()):
        traced = Traced(Kernel(KernelKey.parse(ranking.incumbent(problem), "sm90")), problem)
        assert traced.plans.variables is PlanVariables.EVERYTHING
        traced.assert_agrees(random_points(12, seed))


@pytest.mark.parametrize("tile", ["256x128x128", "16x64x512"])
def test_hopper_kernels_are_traced_with_block_scales(tile):
    kernel = Kernel(KernelKeyBuilder().dtype("fp8").tile(tile).build("sm90"))
    traced = Traced(kernel, Problem(9, 300, 1024, "fp8", scale="block"))
    assert traced.plans.variables is PlanVariables.EVERYTHING
    traced.assert_agrees(random_points(20, 0))


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"pad_m": False, "pad_k": False}, Problem(128, 64, 64, layout="crr")),
        ({"persistent": True, "stream_k": True}, Problem(9, 70, 300, layout="ccr", lda=500)),
        ({"split_k": 4}, Problem(9, 70, 300, "fp8", batch=3, scale="row")),
    ],
)
def test_tile_kernels_are_traced_with_their_refusals(fields, problem):
    builder = KernelKeyBuilder().dtype(problem.dtype).layout(problem.layout).tile(64, 64, 64)
    key = KernelKey.from_fields(builder.build("gfx942").fields | fields, "gfx942")
    traced = Traced(Kernel(key), problem)
    assert traced.plans.variables is PlanVariables.EVERYTHING
    traced.assert_agrees([*random_points(40, 0), *((m, 1.0, 0.0) for m in (64, 500, 501, 6400))])


def test_a_shape_gets_the_shipped_heuristics_picks_and_its_order():
    ranking, problem = (
        Ranking.load(RELEASED / "h100.json"),
        Problem(16, 256, 7168, "bf16"),
    )
    shape, selector = ServedShape.of(problem), Selector(None, "sm90")
    choices = Chooser(ranking, Registry(), 200).choices(shape, [problem])
    picks = {
        selector.select(shape.at(m), ranking, libraries=False).kernel.id for m in range(1, 201)
    }
    assert picks <= {kernel.id for kernel in choices.plans}
    assert choices.measured[problem][0] == ranking.incumbent(problem)
    shipped, analytic = (tier for tier in choices.tiers if tier.source in ("model", "analytic"))
    assert (shipped.model, analytic.model.correction) == (shipped_ranking("sm90").model, None)


def planned_by(argument):
    kernel = cpu_kernel()
    kernel.plan = lambda p, _=ALIGNED: LaunchPlan((Launch("gemm", 1, 1, (argument(p),)),))
    return Traced(kernel, Problem(48, 8, 8, "fp32", alpha=3))


@pytest.mark.parametrize(
    ("argument", "reach"),
    [
        (lambda p: int32(max(-p.m % 7, abs(5 - p.m) >> 2 << 1) & 1023), PlanVariables.EVERYTHING),
        (lambda p: float32(1 - p.alpha * p.beta), PlanVariables.EVERYTHING),
        (
            lambda p: int32(math.trunc(p.alpha) if p.alpha.is_integer() else 0),
            PlanVariables.EVERYTHING,
        ),
        (lambda p: int32(int(p.alpha) + p.m), PlanVariables.ONLY_M),
        (lambda p: int32(math.ceil(p.m / 3)), PlanVariables.NOTHING),
        (lambda p: int32({48: 1}.get(p.m, 2)), PlanVariables.NOTHING),
        (lambda p: int32(p.m if isinstance(p.m, int) else 0), PlanVariables.NOTHING),
        (lambda p: int32(len(f"{p.m}")), PlanVariables.NOTHING),
    ],
)
def test_what_cannot_be_traced_is_kept_to_what_was_tuned(argument, reach):
    traced = planned_by(argument)
    assert traced.plans.variables is reach
    points = [(48, 3.0, 0.0), (77_777, 3.0, 0.0), (12_345, -4.0, 0.7)]
    served = {PlanVariables.NOTHING: 1, PlanVariables.ONLY_M: 2, PlanVariables.EVERYTHING: 3}[reach]
    traced.assert_agrees(points[:served])
    assert [traced.outcome(*point) for point in points[served:]] == [None] * (3 - served)


def test_a_path_that_no_probe_takes_has_no_plan():
    traced = planned_by(lambda p: int32(1 if p.m == 1_234_567 else 2))
    traced.assert_agrees([(1_234_566, 1.0, 0.0)])
    assert traced.outcome(1_234_567) is None


def test_a_plan_with_a_field_that_bundles_lack_is_refused():
    later = dataclasses.make_dataclass("Later", [("skip", int, 0)], bases=(Pointer,), frozen=True)
    with pytest.raises(InputError, match="which a bundle cannot hold"):
        _check_known(later(0, skip=8))


def test_entries_that_a_bundle_does_not_serve_are_named():
    plain, device = Problem(4, 5, 6), DeviceModel("", "sm90", 132)
    others = [RankingEntry("a\x1bconvolution", "not a GEMM", "", {"k": 1.0})]
    entries = [RankingEntry("plain", plain, "", {"vendor": 1.0, "k": 2.0}), *others]
    with pytest.warns(UserWarning, match="Leaving out|vendor") as caught:
        assert served_shapes(Ranking(device, entries)) == {ServedShape.of(plain): [plain]}
    assert r"Leaving out a\x1bconvolution: a bundle serves only GEMMs" in str(caught[0].message)
    assert "vendor library was the fastest on plain" in str(caught[1].message)
    assert "takes 2.00 times as long" in str(caught[1].message)
    with pytest.raises(InputError, match="no entry that a bundle serves"):
        served_shapes(Ranking(device))
