"""The tile family's quantised GEMMs: exact on the emulator, and compiled without spills."""

import random
from functools import partial

import numpy as np
import pytest

from cktune import InputError, Kernel, KernelKeyBuilder, KernelSet, Problem
from cktune.kernels.reflection import instance_of, read_instance
from cktune.model.types import ScaleOrder
from cktune.runtime.buffers import numpy_type
from tests import quantised
from tests.amd import gpu_compiler


def tile(pipeline, *shape, types, layout="rcr"):
    return KernelKeyBuilder().pipeline(pipeline).tile(*shape).dtype(*types).layout(layout)


def case(arch, builder, **fields):
    kernel = Kernel(builder.build(arch))
    return pytest.param(kernel, fields, id=f"{arch}-{kernel.id}")


# Each decoder meets each vendor, and the main loops and reductions take turns.
FOUR_BIT = [
    case(
        "gfx942", tile("compv3", 32, 64, 64, types=("bf16", "int4")), group_size=64, zero_point=True
    ),
    case("gfx950", tile("compv4", 32, 128, 64, types=("bf16", "mxfp4")).persistent().stream_k()),
    case("gfx1100", tile("mem", 16, 64, 128, types=("fp16", "int4")).split_k(2), group_size=-1),
    case("sm80", tile("compv4", 32, 32, 32, types=("bf16", "int4")), epilogue="relu(acc + bias)"),
    case("sm80", tile("mem", 16, 64, 128, types=("fp16", "mxfp4", "fp32"))),
]
BLOCK_SCALED = [
    case(
        "gfx942", tile("compv3", 64, 64, 128, types=("fp8", "fp8", "bf16")).persistent().stream_k()
    ),
    case("gfx950", tile("compv4", 32, 192, 64, types=("fp8", "bf8", "fp32")).wave(1, 2, 1)),
    case(
        "gfx942", tile("compv4", 128, 128, 64, types=("fp8",)).scheduler("interwave").wave(2, 4, 1)
    ),
    case("gfx1201", tile("mem", 32, 32, 64, types=("fp8",), layout="crr").split_k(2)),
    case("sm89", tile("compv4", 64, 64, 128, types=("fp8", "fp8", "fp8")).stages(3)),
]


@pytest.mark.parametrize(("kernel", "fields"), FOUR_BIT)
def test_four_bit_weights_are_exact_on_seeded_problems(kernel, fields):
    pick = random.Random(kernel.id)
    group = max(32, Problem(1, 1, 32, **kernel.variant.fields, **fields).group_size)
    for groups in (2, 3, 7):
        m, n, k = pick.randint(1, 70), pick.randint(1, 150), group * groups
        problem = Problem(
            m,
            n,
            k,
            **kernel.variant.fields,
            **fields,
            batch=pick.randint(1, 2),
            lda=k + pick.choice([0, 0, 8, 1]),
            ldb=k + pick.choice([0, 32]),
            alpha=2,
            beta=pick.choice([0, 1]),
        )
        quantised.assert_exact(kernel, problem, f"emu:{kernel.arch}")


@pytest.mark.parametrize(("kernel", "fields"), FOUR_BIT)
def test_each_weight_is_rounded_once_whatever_its_scale_and_address(kernel, fields):
    """A is the identity, so C is the weights. MXFP4's scales run from subnormal results up."""
    problem = Problem(256, 40, 256, **kernel.variant.fields, **fields)
    generator, given = np.random.default_rng(0), quantised.operands(problem, arch=kernel.arch)
    given["a"][...] = np.eye(256)
    if problem.b_dtype == "int4":
        given["scale_b"][...] = generator.uniform(-2, 2, given["scale_b"].shape)
    else:
        exponents = (96, 141) if problem.dtype == "fp16" else (0, 253)
        given["scale_b"][...] = generator.integers(*exponents, given["scale_b"].shape)
    expected = quantised.result(problem, given, kernel.arch).astype(float)
    misaligned = np.empty(given["b"].size + 1, np.uint8)[1:].reshape(given["b"].shape)
    misaligned[...] = given["b"]
    scales = [given[name] for name in ("scale_b", "zero_b") if name in given]
    d_tensors = {d.name: given[d.name] for d in problem.d_tensors} or None
    run = partial(kernel.run, scales=scales, d_tensors=d_tensors, device=f"emu:{kernel.arch}")
    for b in (given["b"], misaligned):
        c = np.full(expected.shape, np.nan, numpy_type(problem.out_dtype))
        run(given["a"], b, c, problem)
        np.testing.assert_array_equal(c.astype(float), expected)


@pytest.mark.parametrize(("kernel", "fields"), BLOCK_SCALED)
def test_block_scales_are_exact_in_each_order_with_ragged_sizes(kernel, fields):
    sizes = (70, 200, 400), (1, 130, 256), (33, 9, 131), (48, 144, 48)
    for order, (m, n, k) in zip(ScaleOrder, sizes, strict=True):
        problem = Problem(
            m, n, k, **kernel.variant.fields, scale="block", scale_order=order, batch=1 + (m < 40)
        )
        quantised.assert_exact(kernel, problem, f"emu:{kernel.arch}")


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        case("gfx1100", tile("compv3", 32, 32, 64, types=("int8", "int8", "bf16")).split_k(2)),
        case("gfx942", tile("compv3", 32, 32, 64, types=("fp8", "fp8", "fp8"))),
    ],
)
def test_int8_takes_scales_and_an_fp8_result_is_scaled_after_its_epilogue(kernel, fields):
    for scale in ("row", "tensor"):
        problem = Problem(
            37, 50, 160, **kernel.variant.fields, scale=scale, alpha=0.5, epilogue="acc + bias"
        )
        quantised.assert_exact(kernel, problem, f"emu:{kernel.arch}")


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1100", "sm80", "sm89"])
def test_the_default_sets_largest_kernels_compile_without_spills(arch):
    default = KernelSet.load("default").expand(arch, op="gemm")
    problems = [
        Problem(256, 256, 256, "bf16", b_dtype="int4", zero_point=True)
        if arch in ("gfx942", "sm80")
        else Problem(256, 256, 256, "fp16", b_dtype="mxfp4")
    ]
    if arch in ("gfx942", "sm89"):
        problems.append(Problem(256, 256, 256, "fp8", scale="block"))
    for problem in problems:
        kernels = [Kernel(key) for key in default if key.variant == problem.variant]
        kernel = max(
            (kernel for kernel in kernels if kernel.supports(problem)),
            key=lambda kernel: np.prod(kernel.key.algorithm.tile),
        )
        code = gpu_compiler(arch).compile(kernel.source(problem).text)
        assert (code.resources.spills, read_instance(code)) == (0, instance_of(kernel.key))


@pytest.mark.parametrize(
    ("shape", "reason"), [((64, 64, 256), "64 or 128"), ((256, 256, 64), "too few registers")]
)
def test_a_kernel_that_cannot_take_block_scales_says_why(shape, reason):
    kernel = Kernel(tile("compv3", *shape, types=("fp8",)).build("gfx942"))
    assert reason in kernel.why_not(Problem(256, 256, 256, "fp8", scale="block"))


def test_quantised_weights_take_no_ring_of_stages():
    with pytest.raises(InputError, match="go through registers"):
        tile("compv4", 64, 64, 64, types=("fp16", "int4")).stages(3).build("sm80")
