"""The multistage family with no GPU: real compilers for its code, the emulator for its results."""

import random
from dataclasses import replace
from functools import partial

import pytest

from cktune import InputError, Kernel, KernelKeyBuilder, Problem
from cktune.compile import cache
from cktune.kernels.reflection import instance_of, read_instance
from tests.amd import amd_compilers
from tests.export.bundle.test_tracing import Traced, random_points
from tests.kernels.multistage_sample import SAMPLE, key_of, random_problem
from tests.support import assert_computes
from tests.tensors import assert_right


@pytest.mark.parametrize("key", SAMPLE, ids=lambda key: f"{key.arch}-{key.id}")
def test_seeded_problems_are_exact_on_the_emulator_at_every_alignment(key):
    generator = random.Random(key.id)
    run = partial(Kernel(key).run, device=f"emu:{key.arch}")
    for grain, offset in ((8, 0), (8, 1), (2, 0), (1, 0), (1, 1)):
        problem = random_problem(generator, key, grain)
        assert_computes(run, problem, arch=key.arch, offset=offset)


@pytest.mark.parametrize(
    "key", [SAMPLE[0], SAMPLE[1], SAMPLE[5], SAMPLE[8]], ids=lambda key: key.id
)
def test_a_fused_epilogue_is_right_with_and_without_split_k(key):
    generator = random.Random(key.id)
    run = partial(Kernel(key).run, device=f"emu:{key.arch}")
    for grain in (8, 8, 1, 1):
        plain = random_problem(generator, key, grain)
        problem = replace(plain, epilogue="relu(acc * col0 + bias) + d0")
        assert_right(run, problem, arch=key.arch)


@pytest.mark.parametrize("layout", ["rcr", "crr"])
@pytest.mark.parametrize("offset", [0, 1, 4, 7])
def test_odd_lines_shorter_than_a_vector_read_nothing_outside_their_operand(layout, offset):
    kernel = Kernel(key_of("sm90", "fp16", layout, "16x32x32", "1x2x1"))
    for m, n, k in ((1, 1, 9), (9, 3, 1), (3, 35, 5), (19, 7, 67)):
        problem = Problem(m, n, k, layout=layout, batch=2)
        assert_computes(partial(kernel.run, device="emu:sm90"), problem, offset=offset)


@pytest.mark.parametrize("batch", [2**24 - 1, 2**24, 2**25 - 1])
def test_no_grid_passes_hips_limit_on_threads(batch):
    kernel = Kernel(key_of("gfx942", "fp16", "rcr", "16x16x16", "1x1x1", split_k=2))
    problem = Problem(1, 1, 32, batch=batch)
    if batch < 2**24:
        assert all(x.blocks * x.threads < 2**32 for x in kernel.plan(problem).launches)
    else:
        assert "too many matrices" in kernel.why_not(problem)


def test_a_bundle_plans_split_k_as_python_does_for_any_m():
    traced = Traced(Kernel(SAMPLE[0]), Problem(9, 32, 1 << 20, "bf16"))
    every_count_of_slices = [(m, 1.0, 0.0) for m in range(1, 4500, 16)]
    traced.assert_agrees([*random_points(40, 0), *every_count_of_slices])


@pytest.mark.parametrize("slices", [2, 9, 40, 150])
def test_a_dot_product_is_split_as_far_as_k_allows(slices):
    kernel = Kernel(key_of("sm90", "fp32", "rcr", "4x8x8", "1x1x1", split_k=1024))
    problem = Problem(1, 1, 8 * slices - 3, "fp32", alpha=2, beta=1)
    assert kernel.plan(problem).launches[0].blocks == slices
    assert_computes(partial(kernel.run, device="emu:sm90"), problem)


def test_k_is_split_no_further_than_fills_the_gpu():
    kernel = Kernel(key_of("sm90", "bf16", "rcr", "16x32x128", "1x1x4", split_k=1024))
    blocks = [kernel.plan(Problem(9, n, 1 << 20, "bf16")).launches[0].blocks for n in (32, 640)]
    assert all(450 < count <= 4 * 132 for count in blocks)
    assert kernel.plan(Problem(9, 32_000, 1 << 20, "bf16")).launches[0].blocks == 2000


@pytest.mark.parametrize("key", [*SAMPLE[::3], SAMPLE[-1]], ids=lambda key: f"{key.arch}-{key.id}")
def test_it_compiles_without_spills_and_spells_its_instance(key):
    if key.arch.startswith("gfx"):
        amd_compilers(key.arch)
    else:
        pytest.importorskip("cuda.bindings", reason="needs the nvidia extra")
    code = cache.compiled(Kernel(key).source())
    assert (code.resources.spills, read_instance(code)) == (0, instance_of(key))
    assert (code.resources.matrix_instruction is None) == (key.algorithm.warp.k == 4)


@pytest.mark.parametrize(
    ("change", "arch", "rule"),
    [
        (lambda builder: builder.tile(48, 64, 64), "sm90", "powers of two"),
        (lambda builder: builder.tile(16, 16, 16).wave(1, 1, 4), "sm90", "wave times warp"),
        (lambda builder: builder.tile(128, 128, 64), "gfx942", "bytes of shared memory"),
        (lambda builder: builder.dtype("tf32"), "gfx942", "not tf32"),
        (lambda builder: builder.dtype("fp32").warp(16, 16, 8), "sm89", "for fp32 is 4x8x4"),
    ],
)
def test_an_illegal_kernel_is_refused_with_its_rule(change, arch, rule):
    with pytest.raises(InputError, match=rule):
        change(KernelKeyBuilder().pipeline("multistage")).build(arch)
