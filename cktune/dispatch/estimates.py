"""The analytic model: waves, tile fill and rooflines, for many kernels at once.

A stored heuristic was fitted to the terms of one of these functions, and names it. So to change a
term, add a function under a new name. They use only arithmetic and ufuncs, which lets `export`
spell them in C++.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from cktune.dispatch.quantities import above, cluster_slots, either, operands_of
from cktune.dispatch.terms import Machine, Numbers, Sizes, Traits
from cktune.dispatch.tma_gemm import Costs, tma_gemm
from cktune.kernels.family import MOST_COST_TERMS

Estimate = tuple[Numbers, list[Numbers]]
"""The logarithm of the microseconds, and the terms from which a correction is learned."""

_WAVES_1_TRAITS, _WAVES_2_TRAITS = 12, 22
_CYCLE_US = 1 / 1700


def waves_1(
    size: Sizes,
    kernel: Traits,
    machine: Machine,
    reuse: float = 1.0,
    b_share: Numbers = 1.0,
    dequantise: Numbers = 0.0,
) -> Estimate:
    """A tiled kernel on aligned operands. The constants are from a fit to an H100's times.

    `b_share` is the size of B's elements over A's, and `dequantise` the time that a step's take.
    """
    tile_m, tile_n, tile_k, split_k, cluster_m, cluster_n, overlap, peak_fraction = kernel[:8]
    cluster, resident, stages, stream_k = kernel[8:_WAVES_1_TRAITS]
    rows = np.ceil(size.m / (tile_m * cluster_m)) * cluster_m
    columns = np.ceil(size.n / (tile_n * cluster_n)) * cluster_n
    blocks = rows * columns * split_k * size.batch
    slots = cluster_slots(cluster, machine)
    waves = np.ceil(blocks / slots) * (1 - stream_k) + blocks / slots * stream_k
    rounds = np.ceil(waves / resident)
    busy = blocks / (waves * machine.units)
    steps = np.ceil(np.ceil(size.k / tile_k) / split_k)
    used_m, used_n = np.minimum(tile_m, size.m), np.minimum(tile_n, size.n)

    # A small tile moves more for each product, which costs most where loads are not hidden.
    reloads = 0.93 + (2 + 60 * (1 - peak_fraction)) * (1 / tile_m + 1 / tile_n)
    multiply = 2 * tile_m * tile_n * tile_k * reloads / (machine.unit_flops_per_us * peak_fraction)
    unit_bytes_per_us = 3.5 * machine.bytes_per_us / machine.units  # From the last-level cache.
    outside = (tile_m - used_m) * (cluster_n - 1) + (tile_n - used_n) * (cluster_m - 1)
    lines = used_m / cluster_n**0.1 + b_share * used_n / cluster_m**0.1 + 0.65 * outside
    fetch = (
        lines
        * tile_k
        * size.input_bytes
        * (0.26 + 0.74 * busy)
        / (unit_bytes_per_us * peak_fraction)
    )
    latency = 0.66 / stages + 0.05 + 0.0002 * tile_k
    loop = waves * steps * (multiply**6 + fetch**6 + latency**6 + dequantise**6) ** (1 / 6)
    inputs = (size.m + b_share * size.n) * size.k * size.input_bytes / reuse
    moved = inputs + size.m * size.n * size.output_bytes
    memory = size.batch * moved / (0.9 * machine.bytes_per_us)
    is_split = above(split_k, 1)
    stored = 2.2 * used_m * used_n * size.output_bytes + 12 * tile_m * tile_n * is_split
    # With Stream-K a block writes one tile's partial sums, and reads those of other blocks.
    partial_sums = stream_k * 4 * tile_m * tile_n * (1 + np.maximum(1 / waves, 1))
    ends = (
        (waves * stored + partial_sums) / unit_bytes_per_us
        + 1.9 * (rounds - 1) * is_split
        + 2 * fetch
    )
    start = (
        2.4 - overlap + 0.35 * above(cluster_m * cluster_n, 1) + 2 * above(split_k, 8) + stream_k
    )
    time = (loop**3 + memory**3) ** (1 / 3) + ends + start  # Limits near each other both count.

    ratios = (
        tile_m,
        tile_n,
        tile_k,
        split_k,
        cluster_m,
        cluster_n,
        cluster,
        peak_fraction,
        stages,
        resident,
        rows,
        columns,
        waves,
        rounds,
        steps,
        time,
        blocks / machine.units,
        steps / stages,
        loop / memory,
        multiply / fetch,
        latency / fetch,
        used_m / tile_m,
        used_n / tile_n,
    )
    shares = (
        blocks / (waves * slots),
        size.m / (rows * tile_m),
        size.n / (columns * tile_n),
        size.k / (steps * split_k * tile_k),
        1 / waves,
        is_split,
        overlap,
        outside / lines,
        loop / time,
        memory / time,
        ends / time,
        1 / time,
    )
    return np.log(time), [*map(np.log, ratios), *shares]


class _OddLines(NamedTuple):
    """What the multistage family pays for lines that start inside a word."""

    cycles_per_byte: float
    stall_us: float
    """For each batch of loads that goes through registers."""


_THROUGH_REGISTERS = _OddLines(0.004, 0.47)
_SHIFTED = _OddLines(0.02, 0.0)


def waves_2(
    size: Sizes,
    kernel: Traits,
    machine: Machine,
    reuse: float = 1.0,
    odd: _OddLines = _THROUGH_REGISTERS,
) -> Estimate:
    """Adds alignment, layout, packing passes, 4-bit weights and the multistage family.

    Its own constants are from a fit to an H100's times on random problems.
    """
    a, b, c = operands_of(size)
    tiles = np.ceil(size.m / kernel.tile_m) * np.ceil(size.n / kernel.tile_n) * size.batch
    slices = either(kernel.multistage, _slices(size, kernel, machine, tiles), kernel.split_k)
    kernel = kernel._replace(split_k=slices)

    b_share = either(size.four_bit, 0.26, 1.0)
    dequantise = size.four_bit * _dequantising(kernel, machine, tiles)
    log_aligned, terms = waves_1(size, kernel, machine, reuse, b_share, dequantise)
    not_16_bit = np.minimum((size.input_bytes - 2) ** 2, 1)  # wgmma transposes only those.
    packing = 0.0
    sides = (a, size.a_k_major, kernel.transposes_a), (b, size.b_k_major, kernel.transposes_b)
    for operand, k_major, in_registers in sides:
        is_transposed = not_16_bit * (1 - k_major) * (1 - in_registers)
        is_packed = kernel.packs * np.maximum(operand.unaligned, is_transposed)
        packing = packing + is_packed * (2.5 + 2.4 * operand.size_bytes / machine.bytes_per_us)
    unaligned_stores = 3.2 * kernel.packs * c.unaligned * c.size_bytes / machine.bytes_per_us
    slowdown = 1 + kernel.unaligned_cost * np.maximum(a.unaligned, b.unaligned)
    filling = kernel.packs * _filling(size, kernel, machine, tiles)
    tiled = (
        np.exp(log_aligned) * slowdown + packing + unaligned_stores + filling + 0.6 * kernel.packs
    )

    multistage, limits = _multistage(size, kernel, machine, tiles, odd)
    time = either(kernel.multistage, multistage, tiled)
    ratios = (
        size.m,
        size.n,
        size.k,
        size.batch,
        size.input_bytes,
        reuse,
        time,
        kernel.waves_m,
        kernel.waves_n,
        kernel.waves_k,
        kernel.most_resident,
    )
    shares = (
        *a[1:],
        *b[1:],
        *c[1:],
        size.a_k_major,
        size.b_k_major,
        kernel.multistage,
        kernel.packs,
        packing / time,
        filling / time,
        *(kernel.multistage * limit / multistage for limit in limits),
    )
    return np.log(time), [*terms, *map(np.log, ratios), *shares]


def waves_5(size: Sizes, kernel: Traits, machine: Machine, reuse: float = 1.0) -> Estimate:
    """Adds the Hopper family's own estimate, for 16-bit and tf32 operands, and scattered loads."""
    log_time, terms = waves_2(size, kernel, machine, reuse, _SHIFTED)
    time, scattered = np.exp(log_time), kernel.unstaged * _scattered_loads(size, kernel, machine)
    log_time = np.log(time**2 + scattered**2) / 2
    terms.append(scattered / (time + scattered))
    applies = above(kernel.instruction_width, 0) * above(size.input_bytes, 1) * (1 - size.four_bit)
    tma_time, limits = tma_gemm(size, kernel, machine, Costs())
    log_tma_time = np.log(tma_time)
    shares = (
        log_tma_time - log_time,
        np.log(np.maximum(kernel.instruction_width, 1)),
        *(limit / tma_time for limit in limits),
    )
    return either(applies, log_tma_time, log_time), [*terms, *(applies * x for x in shares)]


def _scattered_loads(size: Sizes, kernel: Traits, machine: Machine) -> Numbers:
    """Where K is contiguous, neighbouring threads read other lines. L1 serves one line a cycle."""
    tiles = np.ceil(size.m / kernel.tile_m) * np.ceil(size.n / kernel.tile_n) * size.batch
    rows = size.a_k_major * np.minimum(kernel.tile_m, size.m)
    columns = size.b_k_major * np.minimum(kernel.tile_n, size.n)
    lines = (rows + columns) * np.minimum(size.k * size.input_bytes / 128, 1)
    return tiles * size.k * lines * _CYCLE_US / machine.units


def _dequantising(kernel: Traits, machine: Machine, tiles: Numbers) -> Numbers:
    """For one step. A single warpgroup cannot hide its own instructions' latency."""
    blocks = np.minimum(kernel.resident, np.ceil(tiles * kernel.split_k / machine.units))
    weights_per_us = np.minimum(45e3 * blocks * kernel.waves_n, 75e3)
    return kernel.tile_n * kernel.tile_k / weights_per_us


def _filling(size: Sizes, kernel: Traits, machine: Machine, tiles: Numbers) -> Numbers:
    """TMA fills the 128-byte lines that end outside a matrix far more slowly than it loads."""
    steps = np.ceil(np.ceil(size.k / kernel.tile_k) / kernel.split_k)
    line = 128 / size.input_bytes
    short_k = np.ceil(np.maximum(kernel.tile_k - size.k, 0) / line)
    lines = 0.0
    sides = (size.a_k_major, kernel.tile_m, size.m), (size.b_k_major, kernel.tile_n, size.n)
    for k_major, side, extent in sides:
        narrow = np.ceil(np.maximum(side - extent, 0) / line) * kernel.tile_k
        lines = lines + either(k_major, short_k * np.minimum(side, extent), narrow)
    return 0.0011 * lines * steps * np.ceil(tiles * kernel.split_k / machine.units)


def _slices(size: Sizes, kernel: Traits, machine: Machine, tiles: Numbers) -> Numbers:
    """How far a multistage kernel's plan splits K."""
    steps = np.ceil(size.k / kernel.tile_k)
    enough = np.maximum(np.floor(machine.units * kernel.split_blocks / tiles), 2)
    limit = np.minimum(np.minimum(kernel.split_k, steps), enough)
    return np.ceil(steps / np.ceil(steps / limit))


def _multistage(
    size: Sizes, kernel: Traits, machine: Machine, tiles: Numbers, odd: _OddLines
) -> tuple[Numbers, list[Numbers]]:
    """The microseconds, and those of each thing that limits them."""
    a, b, c = operands_of(size)
    tile_m, tile_n, tile_k, slices = kernel[:4]
    steps = np.ceil(np.ceil(size.k / tile_k) / slices)
    waves = kernel.waves_m * kernel.waves_n * kernel.waves_k
    used_m, used_n = np.minimum(tile_m, size.m), np.minimum(tile_n, size.n)
    line_bytes, cycle = tile_k * size.input_bytes, _CYCLE_US

    # How long one block keeps a compute unit busy.
    multiply = 1.5 * tile_m * tile_n * tile_k / (machine.unit_flops_per_us * kernel.peak_fraction)
    fragment_bytes = (tile_m * kernel.waves_n + tile_n * kernel.waves_m) * line_bytes
    by_fma = above(size.input_bytes, 3) * above(10 * kernel.peak_fraction, 7)
    reads = cycle * fragment_bytes * either(by_fma, 0.019, 0.0049)
    copies, stalls = 0.0, 0.0
    sides = (a, size.a_k_major, tile_m, used_m), (b, size.b_k_major, tile_n, used_n)
    for operand, k_major, side, used in sides:
        copied = either(k_major, used, side) * line_bytes
        copies = copies + cycle * copied * (
            0.0025 + 0.023 * operand.unaligned + odd.cycles_per_byte * operand.odd
        )
        stalls = stalls + odd.stall_us * operand.odd * np.ceil(copied / (1024 * waves))
    step = (multiply**2 + reads**2) ** 0.5 + copies + 21 * cycle * waves
    stores = tile_m * tile_n * kernel.waves_k / 32 + used_m * used_n * (0.015 + 0.08 * c.unaligned)
    block = steps * step + cycle * (stores + 45 * waves)

    # How long it lives, and how many live together. A short K leaves room for more.
    round_trips = np.maximum(
        0.5 * np.maximum(1, steps / np.maximum(kernel.stages - 1, 1)), steps * stalls
    )
    lifetime = round_trips + 0.58 * block * np.maximum(4 / waves, 1) + 0.12
    room = np.floor(kernel.resident * kernel.stages / np.minimum(steps, kernel.stages))
    resident = np.minimum(room, kernel.most_resident)

    per_unit = np.ceil(tiles * slices / machine.units)
    issue, latency = per_unit * block, np.maximum(per_unit / resident, 1) * lifetime
    memory = 0.7 * (a.size_bytes + b.size_bytes + c.size_bytes) / machine.bytes_per_us
    cache = 0.43 * tiles * size.k * (used_m + used_n) * size.input_bytes / machine.bytes_per_us
    partial_bytes = 4 * size.batch * size.m * size.n * slices
    second_pass = above(slices, 1) * (0.73 + 2.9 * partial_bytes / machine.bytes_per_us)
    body = (issue**1.6 + latency**1.6 + memory**1.6 + cache**1.6) ** (1 / 1.6)
    time = 2.5 - kernel.overlap + body + second_pass
    return time, [issue, latency, memory, cache, second_pass]


class Terms(NamedTuple):
    estimate: Callable[..., Estimate]
    traits: int
    """How many of a kernel's traits it reads. Only those are stored."""
    models_convolutions: bool = False
    """Whether the terms of convolution_terms.py follow. They are zero for other problems."""
    family_terms: int = 0
    """How many of the families' own cost terms follow those."""


TERMS: Mapping[str, Terms] = {
    "waves-1": Terms(waves_1, _WAVES_1_TRAITS),
    "waves-2": Terms(waves_2, _WAVES_2_TRAITS),
    "waves-3": Terms(waves_2, _WAVES_2_TRAITS, models_convolutions=True),
    "waves-4": Terms(
        waves_2, _WAVES_2_TRAITS, models_convolutions=True, family_terms=MOST_COST_TERMS
    ),
    "waves-5": Terms(
        waves_5, len(Traits._fields), models_convolutions=True, family_terms=MOST_COST_TERMS
    ),
}
LATEST_TERMS = "waves-5"
