"""The time of a plain GEMM in the Hopper family.

Beside the tensor cores and the memory, TMA itself can set the pace: a line that straddles the
cache's sectors takes it far longer, and multicast divides that among a cluster. The constants are
from a fit to an H100's times on random problems.
"""

from typing import NamedTuple

import numpy as np

from cktune.dispatch.quantities import Operand, above, cluster_slots, either, operands_of
from cktune.dispatch.terms import Machine, Numbers, Sizes, Traits

_LINE_BYTES = 128


class Costs(NamedTuple):
    """Times are in microseconds."""

    multiply: float = 0.96
    """Relative to the time at the peak rate."""
    line: float = 0.00177
    """For TMA to ask for 128 aligned bytes, while every compute unit does so."""
    idle_line: float = 0.113
    """The same on an idle GPU. This and the next five are relative to `line`."""
    off_cache_lines: float = 0.103
    off_sectors: float = 0.492
    off_sectors_across_k: float = 0.469
    outside: float = 1.96
    outside_across_k: float = 1.01
    arrival: float = 0.000864
    """For 128 bytes to enter a compute unit, whoever asked for them."""
    latency: float = 1.1
    """Of a step's loads, which its stages share."""
    memory: float = 1.25
    """Relative to the time at the memory's peak rate. So are the next four."""
    reloads: float = 0.392
    realigning: float = 2.22
    transposing: float = 6.56
    misaligned_writes: float = 0.381
    cache_bytes: float = 14e6
    tile: float = 0.115
    store: float = 1.56e-05
    """For each byte of a tile of C. The next four are relative to it."""
    swapped_store: float = 1.05
    store_off_sectors: float = 0.916
    swapped_store_off_sectors: float = 3.61
    unaligned_store: float = 3.24
    partial_sum: float = 0.000235
    """For each element of a tile. So is the next."""
    streamed_sum: float = 3.74e-05
    streamed_block: float = 0.373
    stream_k: float = 2.39
    second_pass: float = 0.781
    packing_pass: float = 1.13
    multicast: float = 0.258
    start: float = 2.44


class _Input(NamedTuple):
    """A or B, as one kernel loads it."""

    operand: Operand
    extent: Numbers
    side: Numbers
    """Of the tile."""
    k_major: Numbers
    transposed_in_registers: Numbers
    sharers: Numbers
    """The blocks of a cluster that load the same tile."""
    readers: Numbers
    """All the blocks that do."""


class _Loads(NamedTuple):
    packing_us: Numbers
    lines: Numbers
    """What one block receives in a step."""
    requests: Numbers
    """What it asks for, in aligned lines."""
    reloaded_bytes: Numbers
    """What leaves the cache and is read again."""


def _loads(
    each: _Input, waves: Numbers, size: Sizes, kernel: Traits, machine: Machine, costs: Costs
) -> _Loads:
    operand = each.operand
    not_16_bit = np.minimum((size.input_bytes - 2) ** 2, 1)  # wgmma transposes only those.
    is_transposed = not_16_bit * (1 - each.k_major) * (1 - each.transposed_in_registers)
    is_packed = np.maximum(operand.unaligned, is_transposed)
    copying = either(is_transposed, costs.transposing, costs.realigning) * operand.size_bytes
    packing_us = is_packed * (costs.packing_pass + copying / machine.bytes_per_us)

    k_major = np.maximum(each.k_major, is_transposed)
    loaded = either(k_major, np.minimum(each.side, each.extent), each.side)
    lines = loaded * kernel.tile_k * size.input_bytes / _LINE_BYTES
    padded_k = np.ceil(size.k / kernel.tile_k) * kernel.tile_k
    outside = 1 - np.minimum(each.extent / loaded, 1) * size.k / padded_k
    filling = outside * either(k_major, costs.outside, costs.outside_across_k)
    off_sectors = either(k_major, costs.off_sectors, costs.off_sectors_across_k)
    straddling = costs.off_cache_lines * operand.off_cache_lines + off_sectors * operand.off_sectors
    requests = lines * (1 + (1 - is_packed) * straddling + filling) / each.sharers

    evicted = np.minimum(operand.size_bytes / (size.batch * costs.cache_bytes), 1)
    other_clusters = each.readers / each.sharers - 1
    # With Stream-K, tiles that share an operand reach each step of K at different times.
    streamed = kernel.stream_k * np.minimum(1.5 / waves, 1) * other_clusters
    reloads = costs.reloads * streamed
    return _Loads(packing_us, lines, requests, operand.size_bytes * evicted * reloads)


def _ends(size: Sizes, kernel: Traits, c: Operand, waves: Numbers, costs: Costs) -> Numbers:
    """What a block spends outside its main loops: adding partial sums, and storing C."""
    off_sectors = either(kernel.swapped, costs.swapped_store_off_sectors, costs.store_off_sectors)
    slowness = 1 + costs.swapped_store * kernel.swapped + off_sectors * c.off_sectors
    slowness = slowness + costs.unaligned_store * c.unaligned
    stored = np.minimum(kernel.tile_m, size.m) * np.minimum(kernel.tile_n, size.n)
    store = costs.store * slowness * stored * size.output_bytes / kernel.split_k

    sums = kernel.tile_m * kernel.tile_n
    splitting = waves * above(kernel.split_k, 1) * costs.partial_sum * sums
    # With Stream-K, one block adds up all the others' shares of a tile, one after another.
    shares = np.minimum(1 + 1 / waves, np.ceil(size.k / kernel.tile_k))
    streaming = costs.stream_k + shares * (costs.streamed_block + costs.streamed_sum * sums)
    return np.maximum(waves, 1) * (costs.tile + store) + splitting + kernel.stream_k * streaming


def tma_gemm(
    size: Sizes, kernel: Traits, machine: Machine, costs: Costs
) -> tuple[Numbers, list[Numbers]]:
    """The microseconds, and those of each thing that limits them."""
    a, b, c = operands_of(size)
    tile_m, tile_n, tile_k, split_k, cluster_m, cluster_n = kernel[:6]
    rows = np.ceil(size.m / (tile_m * cluster_m)) * cluster_m
    columns = np.ceil(size.n / (tile_n * cluster_n)) * cluster_n
    blocks, slots = rows * columns * split_k * size.batch, cluster_slots(kernel.cluster, machine)
    waves = either(kernel.stream_k, blocks / slots, np.ceil(blocks / slots))
    steps = waves * np.ceil(np.ceil(size.k / tile_k) / split_k)
    inputs = (
        _Input(a, size.m, tile_m, size.a_k_major, kernel.transposes_a, cluster_n, columns),
        _Input(b, size.n, tile_n, size.b_k_major, kernel.transposes_b, cluster_m, rows),
    )
    of_a, of_b = (_loads(each, waves, size, kernel, machine, costs) for each in inputs)

    multiply = steps * 2 * tile_m * tile_n * tile_k * costs.multiply / machine.unit_flops_per_us
    busy = blocks / (waves * machine.units)
    line_us = costs.line * (costs.idle_line + (1 - costs.idle_line) * busy)
    fetch = steps * (of_a.requests + of_b.requests) * line_us
    arrival = steps * (of_a.lines + of_b.lines) * costs.arrival
    together = np.maximum(np.minimum(waves, kernel.resident), 1)
    latency = steps * costs.latency / (kernel.stages * together)
    loop = (multiply**5 + fetch**5 + arrival**5 + latency**5) ** (1 / 5)
    ends = _ends(size, kernel, c, waves, costs)

    traffic = (
        a.size_bytes + b.size_bytes + c.size_bytes * (1 + costs.misaligned_writes * c.off_sectors)
    )
    traffic = traffic + of_a.reloaded_bytes + of_b.reloaded_bytes
    memory = costs.memory * traffic / machine.bytes_per_us
    start = costs.start + 1 - kernel.overlap + costs.multicast * above(cluster_m * cluster_n, 1)
    passes = of_a.packing_us + of_b.packing_us + costs.second_pass * above(split_k, 8)
    time = ((loop + ends) ** 4 + memory**4) ** (1 / 4) + passes + start
    return time, [multiply, fetch, arrival, latency, ends, memory]
