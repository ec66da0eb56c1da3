"""The Hopper family's results on the emulator. The same cases run on an H100 where there is one."""

import random
from functools import partial
from itertools import count, islice

import pytest

from cktune import ConvProblem, Kernel, KernelKeyBuilder, Problem
from cktune.model.plan import Slot, TensorMap
from cktune.ops.gemm import GEMM
from cktune.runtime.emulated_maps import span_bytes
from tests.tensors import assert_right, random_convolution

EVERY_SPREAD = "relu(acc * col0 + bias) + d0"
GELU = "gelu(acc + bias)"


def tile(*sides):
    return KernelKeyBuilder().tile(*sides)


def along(builder, direction, layout="nhwgc"):
    return builder.direction(direction).layout(layout)


def cases(*rows):
    kernels = ((Kernel(builder.build("sm90")), epilogue) for builder, epilogue in rows)
    return [pytest.param(kernel, epilogue, id=kernel.id) for kernel, epilogue in kernels]


# These kinds of kernel are known right on an H100, so here they test the emulator.
PLAIN = cases(
    (tile(128, 256, 64).layout("crr").cluster(2, 2, 1), None),
    (tile(64, 64, 128).dtype("fp8").layout("rrr").stream_k(), None),
    (tile(24, 64, 128).dtype("int8").swap().split_k(3), None),
    (tile(64, 64, 32).dtype("tf32").pipeline("pingpong"), None),
)

FUSED = cases(
    (tile(128, 40, 32).dtype("tf32").layout("ccr").wave(1, 1, 1).cluster(1, 2, 1), GELU),
    (tile(32, 128, 64).dtype("tf32").layout("crr").swap().split_k(2), EVERY_SPREAD),
    (tile(256, 64, 128).dtype("fp8").swap().cluster(2, 1, 1).scheduler("interwave"), EVERY_SPREAD),
    (tile(64, 256, 64).layout("rrr").wave(1, 2, 1).stream_k(), GELU),
    (tile(64, 144, 64).wave(1, 2, 1).split_k(11), EVERY_SPREAD),
    (tile(64, 160, 64).wave(1, 2, 1).split_k(2), GELU),
    (tile(128, 256, 64).dtype("bf16"), GELU),
    (tile(128, 208, 64).pipeline("pingpong").cluster(2, 1, 1), EVERY_SPREAD),
    (tile(104, 128, 64).swap().stream_k(), EVERY_SPREAD),
    (tile(128, 72, 64).dtype("fp16", c="fp32").epilogue("default").cluster(2, 1, 1), EVERY_SPREAD),
    (tile(16, 64, 64).swap().split_k(4), EVERY_SPREAD),
    (tile(128, 64, 128).dtype("fp8").split_k(3).epilogue("cshuffle"), EVERY_SPREAD),
    (tile(128, 40, 64).wave(1, 1, 1).split_k(11), EVERY_SPREAD),
    (tile(128, 72, 64).layout("ccr").cluster(2, 4, 1), GELU),
    (tile(64, 128, 64).layout("rrr").cluster(3, 1, 1).stream_k(), GELU),
)

CONVOLUTIONS = cases(
    (along(tile(128, 128, 64), "fwd").cluster(2, 2, 1).dtype("bf16"), None),
    (along(tile(128, 80, 128), "fwd").pipeline("pingpong"), EVERY_SPREAD),
    (along(tile(40, 64, 64), "fwd", "nwgc").swap().split_k(2), GELU),
    (along(tile(128, 64, 64), "fwd", "ndhwgc").stream_k().epilogue("default"), None),
    (along(tile(128, 64, 64), "bwd_data").cluster(1, 2, 1), None),
    (along(tile(64, 128, 128), "bwd_data", "ndhwgc").pipeline("pingpong"), None),
    (along(tile(64, 64, 64), "bwd_data", "nwgc").persistent(False).dtype("bf16"), None),
    (along(tile(48, 64, 64), "bwd_data").swap().stream_k(), None),
    (along(tile(128, 128, 64), "bwd_weight").stream_k().cluster(2, 1, 1), None),
    (along(tile(64, 64, 128), "bwd_weight", "ndhwgc").swap().dtype("bf16"), None),
    (along(tile(64, 192, 64), "bwd_weight", "nwgc").split_k(2).epilogue("cshuffle"), None),
    (along(tile(64, 64, 64), "bwd_weight").split_k(11), None),
    (along(tile(64, 128, 64), "bwd_data").wave(1, 2, 1), None),
    (along(tile(256, 64, 64), "fwd").swap().wave(2, 1, 1).split_k(3).epilogue("cshuffle"), None),
    (along(tile(128, 64, 64), "bwd_data").swap().pipeline("pingpong"), None),
    (along(tile(256, 48, 64), "fwd").halo(4).cluster(2, 1, 1), GELU),
    (along(tile(248, 64, 64), "fwd", "nwgc").halo(2).swap().pipeline("pingpong"), None),
    (along(tile(128, 64, 64), "fwd", "ndhwgc").halo(1).swap().wave(2, 1, 1).stream_k(), None),
    (along(tile(128, 64, 64), "bwd_data").halo(2).cluster(1, 2, 1).stream_k().dtype("bf16"), None),
    (along(tile(72, 64, 64), "bwd_data").halo(4).swap().split_k(2).epilogue("cshuffle"), None),
)


def random_product(generator, kernel, epilogue):
    pick, types = generator.choice, kernel.variant.fields
    m, n, k = (
        pick([1, 7, generator.randint(1, 300), 8 * generator.randint(20, 70)]) for _ in "mnk"
    )
    k += (kernel.key.signature.split_k - 1) * kernel.key.algorithm.tile.k
    tight = Problem(m, n, k, **types)
    lines = {name: getattr(tight, name) for name in ("lda", "ldb", "ldc")}
    return Problem(
        *(m, n, k),
        **types,
        **{name: ld + pick([0, 1, -ld % 16, -ld % 16]) for name, ld in lines.items()},
        batch=pick([1, 1, 2]),
        broadcast=pick(["none", "a", "b"]),
        alpha=pick([1, -2]),
        beta=pick([0, 2]),
        scale=pick(["none", "tensor", "row"]) if tight.dtype.is_float8 else "none",
        epilogue=epilogue,
    )


def seeded_problems(kernel, epilogue, how_many=12):
    """Each with how many elements its operands lie past an aligned address."""
    generator = random.Random(kernel.id)

    def draw(_):
        if kernel.key.signature.op == GEMM:
            return random_product(generator, kernel, epilogue), generator.choice([0, 0, 1])
        channels, groups = (8, 24, 64, 64, 72, 128), (1, 1, 2)
        fields = {"epilogue": epilogue}
        if kernel.key.signature.split_k > 8:  # Few draws would have enough pixels otherwise.
            fields["n"] = 12
        return random_convolution(generator, kernel.key, channels, groups, **fields), 0

    return list(islice((x for x in map(draw, count()) if kernel.supports(x[0])), how_many))


def at_the_limits():
    """Convolutions that fill the bits of TMA's corners, offsets and steps, with their kernels."""
    for layout, corner in (("nhwgc", 128), ("ndhwgc", 16)):
        for direction in ("fwd", "bwd_data", "bwd_weight"):
            kernel = next(
                kernel
                for kernel, _ in (case.values for case in CONVOLUTIONS)
                if (kernel.key.signature.layout, kernel.key.signature.direction)
                == (layout, direction)
            )
            rest = kernel.key.signature.layout.rank - 1
            for stride, pad, dilation in (
                (1, corner - 1, corner - 1),
                (8, corner, corner // 2),
                (1, corner + 1, 1),
                (1, 0, corner),
                (9, 1, 1),
            ):
                problem = ConvProblem(
                    *(2, 64, 64, (*[2] * rest, 2 * corner + 3), (*[1] * rest, 3)),
                    stride=(*[1] * rest, stride),
                    dilation=(*[1] * rest, dilation),
                    pad=(*[0] * rest, pad),
                    direction=direction,
                    dtype=kernel.key.signature.dtype,
                )
                if kernel.supports(problem):
                    yield kernel, problem


def assert_right_on_the_emulator(kernel, problem, offset=0):
    plan = kernel.plan(problem)
    sizes = *(operand.span_bytes for operand in problem.matrices), plan.workspace_bytes
    for launch in plan.launches:  # The emulator takes a map's word for its tensor's size.
        for recipe in (x for x in launch.arguments if isinstance(x, TensorMap)):
            assert recipe.offset + span_bytes(recipe) <= sizes[Slot(recipe.slot)], problem
    assert_right(partial(kernel.run, device="emu:sm90"), problem, arch="sm90", offset=offset)


@pytest.mark.parametrize(("kernel", "epilogue"), [*PLAIN, *FUSED, *CONVOLUTIONS])
def test_seeded_problems_are_right(kernel, epilogue):
    for problem, offset in seeded_problems(kernel, epilogue):
        assert_right_on_the_emulator(kernel, problem, offset)


def test_whatever_is_accepted_at_tmas_limits_is_right():
    accepted = list(at_the_limits())
    assert 12 <= len(accepted) < 30
    for kernel, problem in accepted:
        assert_right_on_the_emulator(kernel, problem)
