"""The time of a plain GEMM in the Hopper family.

Beside the tensor cores and the memory, TMA itself can set the pace: a line that straddles the
cache's lines or sectors takes it over twice as long, and multicast divides that among a cluster.
The constants are from a fit to an H100's times on random problems.
"""

from typing import NamedTuple

import numpy as np

from cktune.dispatch.quantities import above, cluster_slots, either, operands_of
from cktune.dispatch.terms import Machine, Numbers, Sizes, Traits

_LINE_BYTES = 128


class Costs(NamedTuple):
    """Times are in microseconds."""

    multiply: float = 0.95
    """Relative to the time at the peak rate."""
    narrow: float = 0.3
    """What an instruction of 64 columns adds to that."""
    transposing: float = 0.2
    line: float = 1.34e-3
    """For TMA to ask for 128 aligned bytes, while every compute unit does so."""
    idle_line: float = 0.3
    """The same on an idle GPU. This and the next three are relative to `line`."""
    off_cache_lines: float = 0.44
    off_sectors: float = 0.95
    outside: float = 1.0
    arrival: float = 1.0e-3
    """For 128 bytes to enter a compute unit, whoever asked for them."""
    latency: float = 0.8
    """Of a step's loads, which its stages share."""
    step: float = 0.02
    memory: float = 1.1
    """Relative to the time at the memory's peak rate. So are the next four."""
    misaligned_memory: float = 0.05
    reloads: float = 0.7
    packing: float = 2.4
    unaligned_stores: float = 3.2
    cache_bytes: float = 30e6
    tile: float = 0.2
    store: float = 2e-5
    """For each byte of a tile of C."""
    hidden_share: float = 0.8
    partial_sum: float = 1.2e-4
    """For each element of a tile."""
    streamed_sum: float = 1e-4
    second_pass: float = 1.5
    packing_pass: float = 2.0
    multicast: float = 0.3
    start: float = 2.2


def tma_gemm(
    size: Sizes, kernel: Traits, machine: Machine, costs: Costs
) -> tuple[Numbers, list[Numbers]]:
    """The microseconds, and those of each thing that limits them."""
    a, b, c = operands_of(size)
    tile_m, tile_n, tile_k, split_k, cluster_m, cluster_n = kernel[:6]
    rows = np.ceil(size.m / (tile_m * cluster_m)) * cluster_m
    columns = np.ceil(size.n / (tile_n * cluster_n)) * cluster_n
    blocks, sums = rows * columns * split_k * size.batch, tile_m * tile_n
    slots = cluster_slots(kernel.cluster, machine)
    waves = either(kernel.stream_k, blocks / slots, np.ceil(blocks / slots))
    together = np.maximum(np.minimum(waves, kernel.resident), 1)
    steps = waves * np.ceil(np.ceil(size.k / tile_k) / split_k)

    not_16_bit = np.minimum((size.input_bytes - 2) ** 2, 1)  # wgmma transposes only those.
    requests, arrivals, packing, traffic = 0.0, 0.0, 0.0, c.size_bytes
    # With Stream-K, tiles that share an operand reach each step of K at different times.
    streamed = kernel.stream_k * np.minimum(1.5 / waves, 1)
    for operand, extent, side, k_major, in_registers, sharers, readers in (
        (a, size.m, tile_m, size.a_k_major, kernel.transposes_a, cluster_n, columns),
        (b, size.n, tile_n, size.b_k_major, kernel.transposes_b, cluster_m, rows),
    ):
        is_transposed = not_16_bit * (1 - k_major) * (1 - in_registers)
        is_packed = np.maximum(operand.unaligned, is_transposed)
        copying = costs.packing * operand.size_bytes / machine.bytes_per_us
        packing = packing + is_packed * (costs.packing_pass + copying)
        loaded = either(np.maximum(k_major, is_transposed), np.minimum(side, extent), side)
        lines = loaded * tile_k * size.input_bytes / _LINE_BYTES
        outside = 1 - np.minimum(extent / loaded, 1) * np.minimum(size.k / tile_k, 1)
        straddling = costs.off_cache_lines * operand.off_cache_lines
        straddling = (1 - is_packed) * (straddling + costs.off_sectors * operand.off_sectors)
        requests = requests + lines * (1 + straddling + costs.outside * outside) / sharers
        arrivals = arrivals + lines
        evicted = np.minimum(operand.size_bytes / (size.batch * costs.cache_bytes), 1)
        reloads = costs.reloads * streamed * evicted * (readers / sharers - 1)
        traffic = traffic + operand.size_bytes * (
            1 + costs.misaligned_memory * straddling + reloads
        )

    transposes = np.maximum(kernel.transposes_a, kernel.transposes_b)
    slowness = costs.multiply + costs.transposing * transposes
    slowness = slowness + costs.narrow * (64 / np.maximum(kernel.instruction_width, 8)) ** 2
    multiply = steps * 2 * sums * tile_k * slowness / machine.unit_flops_per_us
    busy = blocks / (waves * machine.units)
    fetch = steps * requests * costs.line * (costs.idle_line + (1 - costs.idle_line) * busy)
    arrival = steps * arrivals * costs.arrival
    latency = steps * (costs.latency / kernel.stages + costs.step) / together
    loop = (multiply**5 + fetch**5 + arrival**5 + latency**5) ** (1 / 5)

    stored = np.minimum(tile_m, size.m) * np.minimum(tile_n, size.n) * size.output_bytes
    exposed = 1 + np.maximum(waves - 1, 0) * (1 - costs.hidden_share * kernel.hides_epilogue)
    ends = exposed * (costs.tile + costs.store * stored / split_k)
    ends = ends + waves * above(split_k, 1) * costs.partial_sum * sums
    ends = ends + kernel.stream_k * costs.streamed_sum * sums * np.maximum(1 / waves, 1) ** 0.5
    memory = costs.memory * traffic / machine.bytes_per_us
    stores = costs.unaligned_stores * c.unaligned * c.size_bytes / machine.bytes_per_us
    start = costs.start + costs.multicast * above(cluster_m * cluster_n, 1)
    start = start + costs.second_pass * above(split_k, 8) + 1 - kernel.overlap
    time = ((loop + ends) ** 4 + memory**4) ** (1 / 4) + packing + stores + start
    return time, [multiply, fetch, arrival, latency, ends, memory]
