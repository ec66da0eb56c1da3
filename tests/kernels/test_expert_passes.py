"""The sort, the tile lists and the final sum that GPU families share, against NumPy."""

from functools import cache
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cktune import GpuBuffer, GroupedProblem, MoeProblem
from cktune.compile.cache import compiled
from cktune.kernels.experts import routing
from cktune.kernels.experts.gate import gate_function
from cktune.model.arch import architecture
from cktune.model.plan import LaunchPlan, Slot
from cktune.model.source import Source
from cktune.model.types import DataType
from cktune.ops.moe.problem import Gate
from cktune.runtime.discovery import open_device
from cktune.runtime.executable import Executable

DEVICES = ["emu:sm90", "emu:gfx942", pytest.param("auto", marks=pytest.mark.gpu("any"))]
INT32 = np.iinfo(np.int32)


def passes_source(target):
    others = '#include "experts/offsets.h"\n#include "experts/sum.h"'
    constants = {"Summed": DataType.BF16}
    return Source.assemble("experts/sort.h", target, constants, gate_function(Gate.CLAMPED), others)


@cache
def device_and_code(spec):
    device = open_device(spec)
    return device, architecture(device.model.arch), compiled(passes_source(device.target))


def run(spec, problem, launches, workspace, memory=None, **arrays):
    """Returns the workspace, which starts as poison, and updates the arrays."""
    device, _, code = device_and_code(spec)
    memory = np.full(workspace.size, 0xFF, np.uint8) if memory is None else memory
    by_slot = {problem.operand(name).slot: array for name, array in arrays.items()}
    by_slot[Slot.WORKSPACE] = memory
    buffers = {slot: GpuBuffer.from_host(array, device) for slot, array in by_slot.items()}
    addresses = [buffers[x].address if x in buffers else 0 for x in range(problem.slot_count)]
    Executable.of_plan(device, code, LaunchPlan(tuple(launches))).launch(addresses, 0)
    for slot, array in by_slot.items():
        buffers[slot].copy_to_host(array)
    return memory


def part(memory, pointer, dtype=np.int32):
    return memory[pointer.offset : pointer.offset + pointer.size].view(dtype)


def assert_tiles_cover(memory, tiles, starts):
    expected, first_tiles = [], [0]
    for expert, (start, end) in enumerate(pairwise(starts)):
        for row in range(start, end, tiles.height):
            expected.append([expert, row, min(tiles.height, end - row), end - start])
        first_tiles.append(len(expected))
    unused = [[0] * 4] * (tiles.capacity - len(expected))
    assert part(memory, tiles.tiles).reshape(-1, 4).tolist() == expected + unused
    assert part(memory, tiles.starts).tolist() == starts
    assert part(memory, tiles.first_tiles).tolist() == first_tiles


def hostile_ids(problem, seed):
    generator = np.random.default_rng(seed)
    draw = problem.router.draw_extreme if seed % 2 else problem.router.draw
    ids = draw(generator).astype(np.int32)
    wild = generator.choice([problem.experts, INT32.max, INT32.min, -7], ids.shape)
    return np.where(generator.random(ids.shape) < 0.05, wild, ids).astype(np.int32)


@pytest.mark.parametrize("spec", DEVICES)
@settings(max_examples=12)
@given(
    tokens=st.integers(1, 300),
    experts=st.sampled_from([4, 7, 16, 33, 256, 600, 1024]),
    top_k=st.integers(1, 4),
    height=st.sampled_from([1, 16, 48, 128]),
    seed=st.integers(0, 99),
)
@example(tokens=1, experts=1, top_k=1, height=8, seed=0)
@example(tokens=8200, experts=1023, top_k=2, height=128, seed=1)
@example(tokens=8200, experts=250, top_k=4, height=16, seed=2)
def test_the_sort_is_stable_and_skips_ids_out_of_range(spec, tokens, experts, top_k, height, seed):
    problem, workspace = MoeProblem(tokens, experts, top_k, 8, 8), routing.WorkspaceLayout()
    sort = routing.sort_slots(problem, device_and_code(spec)[1], workspace, height)
    ids = hostile_ids(problem, seed).ravel()
    memory = run(spec, problem, sort.launches, workspace, topk_ids=ids)

    (kept,) = np.nonzero((ids >= 0) & (ids < experts))
    slots = kept[np.argsort(ids[kept], kind="stable")]
    rows = np.full(len(ids), -1)
    rows[slots] = np.arange(len(slots))
    np.testing.assert_array_equal(part(memory, sort.token_of_row)[: len(slots)], slots // top_k)
    np.testing.assert_array_equal(part(memory, sort.row_of_slot), rows)
    starts = [0, *np.bincount(ids[kept], minlength=experts).cumsum().tolist()]
    assert_tiles_cover(memory, sort.tiles, starts)


@pytest.mark.parametrize("spec", DEVICES)
@settings(max_examples=15)
@given(
    offsets=st.lists(st.integers(-5, 230) | st.sampled_from([INT32.min, INT32.max]), min_size=1),
    rising=st.booleans(),
    height=st.sampled_from([1, 16, 128]),
)
@example(offsets=list(range(1024)), rising=True, height=16)
def test_offsets_that_fall_or_overrun_are_clamped(spec, offsets, rising, height):
    offsets = np.int32(sorted(offsets) if rising else offsets)
    problem, workspace = GroupedProblem(200, 8, 8, len(offsets)), routing.WorkspaceLayout()
    launch, tiles = routing.list_group_tiles(problem, device_and_code(spec)[1], workspace, height)
    memory = run(spec, problem, [launch], workspace, offsets=offsets)
    assert_tiles_cover(memory, tiles, [0, *np.maximum.accumulate(offsets.clip(0, 200)).tolist()])


@pytest.mark.parametrize("spec", DEVICES)
@settings(max_examples=12)
@given(hidden=st.sampled_from([1, 13, 64, 1030, 1040]), top_k=st.sampled_from([1, 3, 8, 11]))
def test_the_sum_takes_each_placed_slot_once(spec, hidden, top_k):
    problem, workspace = MoeProblem(5, 12, top_k, hidden, 8), routing.WorkspaceLayout()
    arch, generator = device_and_code(spec)[1], np.random.default_rng(hidden)
    sort = routing.sort_slots(problem, arch, workspace, 16)
    shape = problem.slots, routing.term_pitch(problem)
    place = workspace.add(2 * int(np.prod(shape)))
    ids = hostile_ids(problem, 1).ravel()
    is_kept = (ids >= 0) & (ids < problem.experts)
    values = generator.integers(-9, 10, shape).astype(np.float32)
    weights = generator.choice(np.float32([0.5, -1, 2]), problem.slots)
    expected = (values * (weights * is_kept)[:, None]).reshape(5, top_k, -1).sum(1)

    values[~is_kept], weights[~is_kept] = np.nan, np.nan
    values = values[np.argsort(np.where(is_kept, ids, problem.experts), kind="stable")]
    memory = np.full(workspace.size, 0xFF, np.uint8)
    part(memory, place, ml_dtypes.bfloat16)[:] = values.ravel()
    y = np.full((5, hidden), np.nan, ml_dtypes.bfloat16)
    launches = *sort.launches, routing.sum_terms(problem, arch, sort, place)
    run(spec, problem, launches, workspace, memory, topk_ids=ids, topk_weights=weights, y=y)
    np.testing.assert_array_equal(y, expected[:, :hidden].astype(y.dtype))
