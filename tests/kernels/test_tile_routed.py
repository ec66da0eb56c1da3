"""The tile family's grouped GEMMs and expert layers, on the emulator against NumPy.

The emulator reports any access outside an operand, by even one byte.
"""

import random

import numpy as np
import pytest

from cktune import GroupedProblem, InputError, Kernel, KernelSet, MoeProblem
from cktune.kernels.patterns import expand, read_alternatives
from cktune.kernels.reflection import instance_of, read_instance
from tests import experts
from tests.amd import gpu_compiler

INT32 = np.iinfo(np.int32)
GPT_OSS = {"gate": "clamped", "interleaved": True, "bias": True}


def kernel_of(arch, op, pipeline, tile, dtype="bf16", layout="rcr", **fields):
    fields |= {"op": op, "pipeline": pipeline, "tile": tile, "dtype": dtype, "layout": layout}
    (key,) = expand({name: read_alternatives(name, x) for name, x in fields.items()}, arch)
    return Kernel(key)


def case(*arguments, problem=None, **fields):
    kernel = kernel_of(*arguments, **fields)
    return pytest.param(kernel, problem or {}, id=f"{kernel.arch}-{kernel.id}")


# The architectures, main loops, layouts, weight formats and gates take turns.
GROUPED = [
    case("gfx942", "grouped", "compv3", "32x64x64", layout="rrr"),
    case("gfx950", "grouped", "compv4", "32x32x32", layout="crr"),
    case("sm80", "grouped", "compv4", "32x32x32", "fp16", "crr", stages=3),
    case("sm90", "grouped", "mem", "16x64x64", b_dtype="fp8"),
]
LAYERS = [
    case("gfx950", "moe", "compv4", "32x64x64"),
    case("gfx942", "moe", "compv3", "32x64x32", layout="rrr", problem={"bias": True}),
    case("sm80", "moe", "compv4", "32x64x32", "fp16", "rrr", stages=3, problem=GPT_OSS),
    case("gfx942", "moe", "mem", "16x64x128", b_dtype="mxfp4", problem=GPT_OSS),
    case("gfx942", "moe", "compv4", "32x64x32", b_dtype="fp8", problem={"gate": "geglu"}),
    case(
        "gfx1100",
        "moe",
        "compv3",
        "32x32x64",
        "fp16",
        b_dtype="int4",
        problem={"gate": "geglu_tanh", "group_size": 32, "zero_point": True},
    ),
]


def random_size(pick, kernel, seed):
    """Whole vectors for two seeds in three, as the pipelined loops need."""
    grain = 32 if kernel.variant.b_dtype.is_four_bit else (16, 8, 1)[seed % 3]
    return grain * pick.randint(1, 160 // grain)


def variant_fields(kernel):
    return {name: getattr(kernel.variant, name) for name in ("dtype", "layout", "b_dtype")}


def run(kernel, problem, operands):
    experts.run(kernel, problem, operands, f"emu:{kernel.arch}")


@pytest.mark.parametrize(("kernel", "fields"), GROUPED)
def test_seeded_grouped_gemms_agree_with_numpy(kernel, fields):
    pick = random.Random(kernel.id)
    for seed in range(6):
        m, n, k = (random_size(pick, kernel, seed) for _ in range(3))
        problem = GroupedProblem(m, n, k, pick.randint(1, 6), **variant_fields(kernel), **fields)
        operands = experts.operands(problem, seed, kernel.arch, offset=int(seed == 3))
        run(kernel, problem, operands)
        experts.assert_close(problem, operands)


@pytest.mark.parametrize(("kernel", "fields"), LAYERS)
def test_seeded_expert_layers_agree_with_numpy(kernel, fields):
    pick = random.Random(kernel.id)
    for seed in range(6):
        count = pick.randint(1, 5)
        routing = pick.randint(1, 30), count, pick.randint(1, min(count, 3))
        sizes = random_size(pick, kernel, seed), random_size(pick, kernel, seed)
        problem = MoeProblem(
            *routing, *sizes, **variant_fields(kernel), **fields, expert_parallel=1 + (seed == 4)
        )
        operands = experts.operands(problem, seed, kernel.arch, offset=int(seed == 3))
        run(kernel, problem, operands)
        experts.assert_close(problem, operands)


@pytest.mark.parametrize(("kernel", "fields"), GROUPED)
@pytest.mark.parametrize("offsets", [[30, 10, 20, 40], [INT32.min, 5, INT32.max, 7]])
def test_bad_offsets_cause_no_access_outside_the_operands(kernel, fields, offsets):
    problem = GroupedProblem(48, 24, 48, 4, **variant_fields(kernel), **fields)
    operands = experts.operands(problem, arch=kernel.arch) | {"offsets": np.int32(offsets)}
    run(kernel, problem, operands)
    if problem.is_weight_gradient:  # Its groups may then overlap.
        assert np.isfinite(operands["c"].astype(float)).all()
    else:
        experts.assert_close(problem, operands)


@pytest.mark.parametrize(("kernel", "fields"), LAYERS)
def test_ids_out_of_range_are_skipped(kernel, fields):
    problem = MoeProblem(4, 3, 2, 64, 32, **variant_fields(kernel), **fields)
    operands = experts.operands(problem, arch=kernel.arch)
    operands["topk_ids"][:] = [[3, -1], [INT32.max, 0], [2, INT32.min], [1, 1]]
    run(kernel, problem, operands)
    experts.assert_close(problem, operands)


@pytest.mark.parametrize(
    ("arch", "problem"),
    [
        ("gfx942", MoeProblem(64, 4, 2, 256, 128, b_dtype="fp8")),
        ("gfx950", MoeProblem(64, 4, 2, 256, 128)),
        ("gfx1100", GroupedProblem(256, 256, 256, 4, layout="crr")),
        ("sm80", MoeProblem(64, 4, 2, 256, 128, layout="rrr", **GPT_OSS)),
    ],
    ids=str,
)
def test_the_default_sets_largest_kernel_compiles_without_spills(arch, problem):
    keys = KernelSet.load("default").narrowed(arch, problem.variant)
    kernel = Kernel(max(keys, key=lambda key: np.prod(key.algorithm.tile)))
    code = gpu_compiler(arch).compile(kernel.source(problem).text)
    assert (code.resources.spills, read_instance(code)) == (0, instance_of(kernel.key))


def test_what_it_cannot_do_is_refused_with_the_reason():
    with pytest.raises(InputError, match="must be cshuffle"):
        kernel_of("gfx942", "moe", "mem", "16x64x64", epilogue="default")
    kernel = kernel_of("gfx942", "moe", "mem", "16x64x64")
    assert "under 4 GiB" in kernel.why_not(MoeProblem(1 << 19, 8, 2, 4096, 64))
