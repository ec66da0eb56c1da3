"""Bundles of expert layers, grouped GEMMs and quantised GEMMs, on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from cktune import GroupedProblem, Kernel, MoeProblem, Problem, Registry
from cktune.dispatch.selection import Selector
from cktune.export.bundle.shapes import shape_of
from cktune.kernels.key import Shape
from cktune.model.plan import ALIGNED, Launch, Pointer, Repack, Slot, int64
from cktune.runtime.discovery import open_device
from tests import experts, quantised
from tests.export.bundle.programs import export, ranking_of
from tests.support import CPU

LAYER = MoeProblem(
    8, 6, 2, 64, 32, b_dtype="mxfp4", gate="clamped", interleaved=True, bias=True, skew=0.1
)
GRADIENT = GroupedProblem(20, 9, 40, 5, layout="crr")
REPACKED = GroupedProblem(30, 16, 24, 3, "fp16", "rrr")
INT4 = Problem(4, 24, 256, "bf16", b_dtype="int4", zero_point=True)
BLOCK = Problem(5, 130, 200, "fp8", out_dtype="bf16", scale="block")
PROBLEMS = LAYER, GRADIENT, REPACKED, INT4, BLOCK
HEADER = 256

_ADD_HEADER = f"""
CKTUNE_KERNEL add_header(const u8* from, u8* to, i64 size) {{
  __builtin_memcpy(to + {HEADER}, from, size);
}}
CKTUNE_EXPORT(add_header)
"""


class Repacking(Kernel):
    """It reads a copy of B that starts with a header, and is compiled anew for over 100 rows."""

    def source(self, problem=None):
        source = super().source(problem)
        note = "// Many rows." if problem and problem.m > 100 else ""
        return replace(source, text=source.text + _ADD_HEADER + note)

    def plan(self, problem, alignments=ALIGNED):
        b = problem.operand("b").pointer
        launch = Launch("add_header", 1, 1, (b, Pointer(Slot.WORKSPACE), int64(b.size)))
        repack = Repack(b.slot, "with a header", HEADER + b.size, (launch,))
        plan = super().plan(problem, alignments).moved({b.slot: (b.slot, HEADER)})
        return replace(plan, repacks=(repack,))


@pytest.fixture(scope="module")
def tuned():
    """A ranking and its registry. The layer has two kernels, each tuned at one size."""
    kernels = {problem: experts.cpu_kernel_for(problem.variant) for problem in PROBLEMS[:3]}
    kernels |= {
        p: Selector(None, CPU).select(p, None, libraries=False).kernel for p in PROBLEMS[3:]
    }
    kernels[REPACKED] = Repacking(kernels[REPACKED].key)
    kernels[LAYER.with_load(100)] = Kernel(kernels[LAYER].key.replace(tile=Shape(48, 128, 128)))
    winners = {problem: [kernel.id] for problem, kernel in kernels.items()}
    registry = Registry()
    registry.register_kernel(kernels[REPACKED])
    return ranking_of(open_device("cpu").model, winners, list(kernels.values())), registry


@pytest.fixture(scope="module")
def bundle(folder, tuned):
    ranking, registry = tuned
    return export(ranking, folder / "named", every_m=150, registry=registry)


def request(verb, problem, load, *words):
    place = PROBLEMS.index(problem) + (problem is not LAYER)  # The layer is listed twice.
    return " ".join(map(str, [verb, place, load, *words]))


@pytest.mark.parametrize("tuned_problem", PROBLEMS, ids=str)
def test_each_kind_is_right_at_any_load(ask_by_name, bundle, tmp_path, tuned_problem):
    for load in (1, tuned_problem.load, 333):
        problem = shape_of(tuned_problem).at(load)
        is_gemm = isinstance(problem, Problem)
        given = quantised.operands(problem) if is_gemm else experts.operands(problem, seed=load)
        for name, array in given.items():
            (tmp_path / name).write_bytes(array.tobytes("A"))
        (answer,) = ask_by_name(bundle, [request("compute", tuned_problem, load, tmp_path, *given)])
        assert not answer.startswith(("Error", "None")), answer
        result = given[problem.result.name]
        found = np.fromfile(tmp_path / problem.result.name, result.dtype).reshape(result.shape)
        if is_gemm:
            np.testing.assert_array_equal(found, quantised.result(problem, given))
        else:
            experts.assert_close(problem, given | {problem.result.name: found})


def test_it_picks_what_python_picks(ask_by_name, bundle, tuned):
    ranking, registry = tuned
    selector = Selector(registry, CPU, closed=False, model=ranking.device)
    loads = [*range(1, 151), 1024, 2**20]
    picks = [selector.select(LAYER.with_load(load), ranking).kernel.id for load in loads]
    assert picks[7] != picks[90] == picks[99]
    assert ask_by_name(bundle, [request("select", LAYER, load) for load in loads]) == picks


def test_a_problem_written_in_cpp_has_pythons_defaults(ask_by_name, bundle):
    *served, other = ask_by_name(bundle, [f"written {place} 7" for place in range(4)])
    assert served == ask_by_name(bundle, [request("select", p, 7) for p in (LAYER, INT4, GRADIENT)])
    assert not any(answer.startswith("None") for answer in served)
    assert other.startswith("None: nothing that differs from it only in its rows or tokens")


def test_it_lists_the_operands_and_leaves_out_a_constant_that_only_a_copy_serves(
    ask_by_name, bundle
):
    for tuned_problem in PROBLEMS:
        problem = shape_of(tuned_problem).at(77)
        sizes = {operand.name: operand.tensor.span_bytes for operand in problem.operands}
        if tuned_problem is REPACKED:
            sizes["b_repacked"] = HEADER + sizes.pop("b")
        (answer,) = ask_by_name(bundle, [request("operands", tuned_problem, 77)])
        assert answer.split()[:-1] == [f"{name}={size}" for name, size in sizes.items()]


def test_bad_operands_are_refused_before_anything_runs(ask_by_name, bundle):
    right = {name: (i + 1) << 40 for i, name in enumerate(["a", "b_repacked", "c", "offsets"])}

    def call(*first, **changes):
        pairs = [word for pair in (right | changes).items() for word in pair]
        return request(*first[:1] or ["call"], REPACKED, 9, *first[1:], *pairs)

    expected = {
        call(): "needs a workspace of",
        call(offsets=0): "offsets is missing",
        call(b_repacked=0, b=9 << 40): "b_repacked is missing. Make it once, with repack",
        call(offset=64): "offset is unknown",
        call(offsets=2): "offsets is not aligned to 4 bytes",
        call(c=right["a"] + 2): "c overlaps a",
        call("call", "a", 512): "a is given twice",
        call("repack", "b_repacked", b_repacked=0, workspace=9 << 40): "b is missing",
        call("repack", "b_repacked", b_repacked=0, b=512, workspace=256): "b_repacked overlaps b",
        call("repack", "a", workspace=256): "a is no repacked operand",
        request("call", LAYER, 0): "M must be between 1 and",
        request("call", LAYER, 2**30): "it routes",
        request("run", INT4, 4): "is quantised, so give its operands by name, to call",
    }
    for answer, part in zip(ask_by_name(bundle, expected), expected.values(), strict=True):
        assert answer.startswith("Error: ")
        assert part in answer


def test_only_a_bundle_that_needs_it_has_the_later_version(bundle, cpu_bundle):
    versions = [(x / "contents.txt").read_bytes().split()[1] for x in (cpu_bundle, bundle)]
    assert versions == [b"2", b"3"]
