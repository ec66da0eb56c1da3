"""4-bit GEMMs, grouped GEMMs and expert layers on Hopper: on the emulator, and in NVRTC."""

import ml_dtypes
import numpy as np
import pytest

from cktune import CompileError, GroupedProblem, InputError, Kernel, KernelSet, MoeProblem, Problem
from cktune.kernels.hopper_grouped.geometry import GroupedPipeline
from cktune.kernels.reflection import instance_of, read_instance
from cktune.measure.compiler_pool import compile_all
from tests import experts, quantised
from tests.kernels.hopper_weight_cases import (
    FOUR_BIT_GEMMS,
    GPT_OSS,
    ROUTED,
    four_bit,
    seeded_gemms,
    seeded_routed_problems,
)
from tests.kernels.test_hopper import nvrtc  # noqa: F401 (a fixture)

INT32 = np.iinfo(np.int32)


def assert_right(kernel, problem, given):
    experts.run(kernel, problem, given, "emu:sm90")
    experts.assert_close(problem, given)


def routed_kernel(op, b_dtype):
    kernels = (case.values[0] for case in ROUTED)
    return next(k for k in kernels if (k.variant.op, k.variant.b_dtype) == (op, b_dtype))


@pytest.mark.parametrize(("kernel", "fields"), FOUR_BIT_GEMMS)
def test_four_bit_gemms_are_exact(kernel, fields):
    for problem in seeded_gemms(kernel, fields):
        quantised.assert_exact(kernel, problem, "emu:sm90")


@pytest.mark.parametrize(("kernel", "fields"), ROUTED)
def test_routed_problems_agree_with_numpy(kernel, fields):
    for seed, problem in enumerate(seeded_routed_problems(kernel, fields)):
        assert_right(kernel, problem, experts.operands(problem, seed, "sm90"))


@pytest.mark.parametrize(
    "offsets", [[300, 10, 20, 310], [-9, 5, INT32.max, 7], [INT32.min, 9, 9, 999]]
)
def test_bad_offsets_are_clamped_and_a_long_group_takes_several_strips(offsets):
    problem = GroupedProblem(330, 136, 24, 4, layout="rrr")
    given = experts.operands(problem, arch="sm90") | {"offsets": np.int32(offsets)}
    assert_right(routed_kernel("grouped", "bf16"), problem, given)


def test_a_nan_among_fp8_weights_reaches_the_result():
    problem = MoeProblem(1, 1, 1, 16, 8, b_dtype="fp8")
    given = experts.operands(problem, arch="sm90")
    given["w2"].reshape(16, 8)[5, 3] = ml_dtypes.float8_e4m3fn("nan")
    experts.run(routed_kernel("moe", "fp8"), problem, given, "emu:sm90")
    assert np.flatnonzero(np.isnan(given["y"].astype(float))).tolist() == [5]


@pytest.mark.parametrize(
    ("n", "fields"), [(256, {"wave": "1x2x1"}), (128, {"pipeline": "pingpong"})]
)
def test_four_bit_tiles_whose_wgmmas_ptxas_would_serialise_are_refused(n, fields):
    four_bit((144, n, 128), **fields)
    with pytest.raises(InputError, match="200 accumulators, and has room for 192"):
        four_bit((152, n, 128), **fields)


def test_every_kernel_shares_one_copy_of_the_weights():
    problem = Problem(64, 4096, 4096, "bf16", b_dtype="int4")
    keys = KernelSet.load("default").narrowed("sm90", problem.variant)
    plans = [Kernel(key).plan(problem) for key in keys if Kernel(key).supports(problem)]
    repacks = [(repack.format, repack.size) for plan in plans for repack in plan.repacks]
    assert len(repacks) > 10
    ((_, size),) = set(repacks)
    assert size == sum(problem.operand(name).touched_bytes for name in ("b", "scale_b"))


def fullest_default_kernels(problem):
    """One for each tile that no other tile of its pipeline contains."""
    keys = KernelSet.load("default").narrowed("sm90", problem.variant)
    by_tile = {
        (key.algorithm.pipeline, key.algorithm.tile.m, key.algorithm.tile.n): key
        for key in keys
        if key.algorithm.pipeline in ("tma", *GroupedPipeline)
    }

    def tiles_containing(pipeline, m, n):
        return sum(x[0] == pipeline and x[1] >= m and x[2] >= n for x in by_tile)

    return [Kernel(key) for tile, key in by_tile.items() if tiles_containing(*tile) == 1]


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(
    "problem",
    [
        Problem(4096, 4096, 4096, "bf16", b_dtype="int4", group_size=32, zero_point=True),
        GroupedProblem(4096, 4096, 4096, 8, "bf16"),
        GroupedProblem(4096, 4096, 4096, 8, "bf16", b_dtype="fp8"),
        MoeProblem(4096, 8, 2, 4096, 4096, layout="rrr", **GPT_OSS),
        MoeProblem(4096, 8, 2, 4096, 4096, b_dtype="mxfp4", **GPT_OSS),
        MoeProblem(4096, 8, 2, 4096, 4096, b_dtype="int4", group_size=32, zero_point=True),
    ],
    ids=str,
)
def test_the_fullest_default_kernels_do_not_spill(problem):
    """With the weights and epilogues that take the most registers."""
    kernels = fullest_default_kernels(problem)
    assert len(kernels) >= 2
    compiled = compile_all([kernel.source(problem) for kernel in kernels], lambda *_: None)
    for kernel in kernels:
        code = compiled[kernel.source(problem)]
        assert not isinstance(code, CompileError), f"{kernel.id}: {code}"
        assert (code.resources.spills, code.resources.registers) == (0, 168), kernel.id
        assert read_instance(code) == instance_of(kernel.key)
