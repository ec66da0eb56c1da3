"""The outer family: on the emulator, through real compilers, and on a GPU where there is one."""

import random
from dataclasses import replace
from functools import partial

import pytest

from cktune import InputError, Kernel, KernelKeyBuilder, Problem
from cktune.compile import cache
from cktune.kernels.families import space_for
from cktune.kernels.reflection import instance_of, read_instance
from cktune.kernels.sampling import covering_sample
from cktune.measure.compiler_pool import compile_all
from cktune.runtime.discovery import open_device
from tests.amd import amd_compilers
from tests.export.bundle.test_tracing import Traced, random_points
from tests.support import assert_computes, run_on_copies
from tests.tensors import assert_right

OUTER = KernelKeyBuilder().pipeline("outer")
SAMPLE = [
    OUTER.dtype("bf16").layout("rcr").tile(16, 128, 2).build("sm90"),
    OUTER.dtype("fp16", c="fp32").layout("crr").tile(32, 32, 4).warp(8, 1, 1).build("sm80"),
    OUTER.dtype("tf32").layout("rrr").tile(4, 256, 1).build("sm90"),
    OUTER.dtype("fp32").layout("ccr").tile(128, 1, 8).build("gfx942"),
]


def problems_for(kernel):
    """Aligned and not, with ragged edges, batches and a beta."""
    generator, tile = random.Random(kernel.id), kernel.key.algorithm.tile
    for grain, alpha, beta in ((8, 1, 0), (8, 2, 1), (1, -2, 0), (1, 1, 1)):
        m, n = (grain * generator.randint(1, 2 * side // grain + 2) for side in tile[:2])
        k, broadcast = generator.randint(1, 2 * tile.k + 1), generator.choice(["none", "a", "b"])
        others = {"batch": 2, "broadcast": broadcast, "alpha": alpha, "beta": beta}
        yield Problem(m, n, k, **kernel.variant.fields, **others)


@pytest.mark.parametrize("key", SAMPLE, ids=lambda key: key.id)
def test_seeded_problems_are_exact_on_the_emulator(key):
    kernel = Kernel(key)
    run = partial(kernel.run, device=f"emu:{key.arch}")
    for problem in problems_for(kernel):
        for offset in (0, 1):
            assert_computes(run, problem, arch=key.arch, offset=offset)


def test_a_fused_epilogue_is_right():
    kernel = Kernel(SAMPLE[0])
    for plain in problems_for(kernel):
        problem = replace(plain, epilogue="relu(acc * col0 + bias) + d0")
        assert_right(partial(kernel.run, device="emu:sm90"), problem, arch="sm90")


def test_a_bundle_plans_it_as_python_does_for_any_m():
    Traced(Kernel(SAMPLE[0]), Problem(9, 300, 3, "bf16")).assert_agrees(random_points(40, 0))


@pytest.mark.parametrize("key", SAMPLE[::3], ids=lambda key: key.id)
def test_it_compiles_without_spills_and_spells_its_instance(key):
    if key.arch.startswith("gfx"):
        amd_compilers(key.arch)
    else:
        pytest.importorskip("cuda.bindings", reason="needs the nvidia extra")
    code = cache.compiled(Kernel(key).source())
    assert (code.resources.spills, read_instance(code)) == (0, instance_of(key))


def test_it_refuses_a_long_k_and_a_block_that_is_too_large():
    assert "short K" in Kernel(SAMPLE[0]).why_not(Problem(8, 8, 65, "bf16"))
    with pytest.raises(InputError, match="gives the threads"):
        OUTER.tile(64, 64, 1).warp(1, 1, 1).build("sm90")


@pytest.mark.gpu("any")
def test_a_sample_of_every_choice_is_exact_on_a_gpu():
    arch = open_device().model.arch
    kernels = [Kernel(key) for key in covering_sample(space_for(arch, "outer"), 24)]
    compile_all([kernel.source() for kernel in kernels], lambda *_: None)
    for kernel in kernels:
        for problem in problems_for(kernel):
            assert_computes(run_on_copies(kernel), problem, arch=arch)
