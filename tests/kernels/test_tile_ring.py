"""compv4's ring of stages on NVIDIA: its machine code's resources, and its results."""

from functools import partial

import pytest

from cktune import InputError, Kernel, KernelKeyBuilder, Problem
from cktune.kernels.reflection import describe, instance_of, parse_instance
from cktune.kernels.tile.geometry import Geometry
from tests.amd import gpu_compiler
from tests.support import assert_computes


def ring(layout="rcr", dtype="fp16"):
    return KernelKeyBuilder().dtype(dtype).layout(layout).pipeline("compv4").stages(3)


@pytest.mark.parametrize(
    "builder",
    [
        ring().tile(64, 64, 64).stages(4).persistent(),
        ring("crr").tile(96, 32, 16).wave(2, 1, 1),
        ring("rrr", "bf16").tile(32, 128, 32).wave(1, 4, 1).split_k(2),
        ring("ccr").tile(64, 16, 32).wave(4, 1, 1).persistent().stream_k(),
        ring().tile(112, 32, 32).wave(2, 1, 1).persistent(),
        ring().tile(48, 32, 128).wave(2, 1, 1).split_k(2).epilogue("default"),
    ],
    ids=lambda builder: builder.build("sm80").id,
)
def test_any_layout_edge_and_tail_of_k_is_exact(builder):
    kernel = Kernel(builder.build("sm80"))
    for m, n, k, offset in [(136, 136, 328, 0), (8, 24, 8, 0), (96, 64, 131, 0), (70, 9, 64, 1)]:
        problem = Problem(m, n, k, **kernel.variant.fields)
        assert_computes(partial(kernel.run, device="emu:sm80"), problem, offset=offset)


@pytest.mark.parametrize("stages", [3, 4])
def test_a_block_goes_from_tile_to_tile_with_its_ring_at_any_buffer(stages):
    builder = ring().tile(112, 32, 32).wave(2, 1, 1).stages(stages).persistent()
    kernel = Kernel(builder.build("sm80"))
    assert Geometry(kernel.key).chains_tiles
    # From too few steps to fill the ring up to a lap and a half, then two kinds of tail.
    for k in [*range(32, 200, 32), 136, 131]:
        assert_computes(partial(kernel.run, device="emu:sm80"), Problem(144, 104, k, batch=2))


@pytest.mark.parametrize(
    ("layout", "rows", "arch"), [("rcr", 128, "sm80"), ("crr", 128, "sm80"), ("rcr", 176, "sm90")]
)
def test_the_largest_tile_does_not_spill_and_spells_its_stages(layout, rows, arch):
    gpu_compiler(arch)
    key = ring(layout).tile(rows, 256, 64).wave(2, 4, 1).persistent().build(arch)
    described = describe(Kernel(key))
    assert described.resources.spills == 0
    assert parse_instance(described.instance) == key
    assert "stages" not in instance_of(key.replace(stages=0))


@pytest.mark.parametrize(
    ("builder", "rule"),
    [
        (ring().pipeline("compv3"), "only compv4"),
        (ring().stages(2), "0, for two buffers, or from 3 to 8"),
        (ring("rrr", "int8"), "must be rcr"),
        (ring(dtype="fp32"), "no fp32"),
    ],
)
def test_an_illegal_ring_is_refused_with_its_rule(builder, rule):
    with pytest.raises(InputError, match=rule):
        builder.tile(64, 64, 32).build("sm80")


@pytest.mark.parametrize(
    "builder",
    [
        ring("rrr"),
        ring().stages(0),
        ring().persistent().stream_k(),
        ring().pad(m=False),
    ],
)
def test_a_short_row_of_waves_needs_a_padded_rcr_ring_without_stream_k(builder):
    with pytest.raises(InputError, match="multiple of wave times warp"):
        builder.tile(112, 32, 32).wave(2, 1, 1).build("sm80")
