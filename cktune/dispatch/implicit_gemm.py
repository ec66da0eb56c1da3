"""The time of a convolution as an implicit GEMM, in the Hopper and tile families.

Beside a plain GEMM's, it counts what gathering costs: each tap loads its pixels again, so the
last-level cache often sets the pace. The constants are from a fit to an H100's and an H200's times.
"""

from typing import NamedTuple, Self

import numpy as np

from cktune.dispatch.quantities import cluster_slots
from cktune.dispatch.terms import Machine, Numbers, Traits
from cktune.kernels.hopper.relayouts import LINE, line_cost, loaded_channels, multiplied_share
from cktune.kernels.relayout import Relayout
from cktune.kernels.window import is_phased, mean_depth
from cktune.model.problem_base import Product
from cktune.model.types import Direction

_LINE_BYTES = 128
_MOST_RESIDENT = 8
_MULTICAST_GAIN = 0.1  # As an exponent of the blocks that share a load.


class ImplicitProduct(NamedTuple):
    m: Numbers
    n: Numbers
    k: Numbers
    batch: Numbers
    element_bytes: Numbers
    mean_depth: Numbers
    """As a share of K. The phases of a strided bwd_data have unequal numbers of taps."""
    is_phased: Numbers
    is_gradient: Numbers
    b_k_major: Numbers
    a_line_cost: Numbers
    b_line_cost: Numbers
    """What TMA takes for each operand's lines, over its time for whole and aligned ones."""
    by_elements: Numbers
    """1 if pixels or taps do not start on 16-byte vectors."""
    touched_bytes: Numbers
    taps: Numbers
    """How many of them one step covers."""
    multiplied_share: Numbers
    """Of K. The rest is padding that the kernel skips."""

    @classmethod
    def of(cls, relayout: Relayout, product: Product, halo: int = 0) -> Self:
        inner, size = relayout.inner, relayout.inner.dtype.size
        channels = loaded_channels(relayout)
        return cls(
            *product,
            size,
            mean_depth(inner),
            is_phased(inner),
            inner.direction is Direction.BACKWARD_WEIGHT,
            inner.direction is Direction.FORWARD,
            line_cost(channels[0]),
            line_cost(channels[1]),
            any(count * size % 16 for count in channels),
            inner.touched_bytes,
            halo + 1,
            multiplied_share(relayout.problem) if halo else 1,
        )


class Costs(NamedTuple):
    """One family's. Times are in microseconds."""

    multiply: float
    """Relative to the time at the kernel's peak rate."""
    line: float
    """To load 128 aligned bytes, while every compute unit does so."""
    idle_line: float
    """The same on an idle GPU. This and the next three are relative to `line`."""
    ragged_line: float
    """How much of the rest of `line_cost` applies."""
    by_elements: float
    outside: float
    """A line that lies wholly past the matrix, where K is not contiguous."""
    latency: float
    """Of a step's loads, which its stages share."""
    step: float
    phased_step: float
    memory: float
    """Relative to the time at the memory's peak rate."""
    tile: float
    store: float
    partial_sum: float
    """These two are for each element of a tile."""
    second_pass: float
    stream_k: float
    start: float
    resident_sums: float = 0.0
    """How many sums a compute unit holds at once, if the kernel's traits do not tell."""


HOPPER = Costs(
    multiply=0.9,
    line=1.34e-3,
    idle_line=0.11,
    ragged_line=1.0,
    by_elements=0.001,
    outside=3.1,
    latency=1.07,
    step=0.001,
    phased_step=0.18,
    memory=1.02,
    tile=0.3,
    store=3.4e-5,
    partial_sum=2e-4,
    second_pass=0.1,
    stream_k=0.5,
    start=2.6,
)
TILE = Costs(
    multiply=1.76,
    line=2.3e-3,
    idle_line=1.0,
    ragged_line=0.4,
    by_elements=5.5,
    outside=2.3,
    latency=0.5,
    step=0.5,
    phased_step=0.005,
    memory=1.5,
    tile=4.0,
    store=1e-5,
    partial_sum=8e-5,
    second_pass=1.0,
    stream_k=1.0,
    start=1.5,
    resident_sums=16384,
)


def implicit_gemm(size: ImplicitProduct, kernel: Traits, machine: Machine, costs: Costs) -> Numbers:
    """In microseconds."""
    tile_m, tile_n, tile_k, split_k = kernel[:4]
    rows = np.ceil(size.m / (tile_m * kernel.cluster_m)) * kernel.cluster_m
    columns = np.ceil(size.n / (tile_n * kernel.cluster_n)) * kernel.cluster_n
    blocks, sums = rows * columns * split_k * size.batch, tile_m * tile_n
    slots = cluster_slots(kernel.cluster, machine)
    waves = np.where(kernel.stream_k, blocks / slots, np.ceil(blocks / slots))
    resident = np.maximum(kernel.resident, np.floor(costs.resident_sums / sums))
    together = np.clip(waves, 1, np.minimum(resident, _MOST_RESIDENT))
    longest = np.ceil(np.ceil(size.k / (size.taps * tile_k)) / split_k)
    steps = np.maximum(waves * np.maximum(longest * size.mean_depth, 1), longest * size.is_phased)

    step_flops = 2 * sums * tile_k * size.taps * size.multiplied_share
    multiply = step_flops * costs.multiply / (machine.unit_flops_per_us * kernel.peak_fraction)
    busy = blocks / (waves * machine.units)
    line_us = costs.line * (costs.idle_line + (1 - costs.idle_line) * busy)
    fetch = line_us * _lines(size, kernel, costs)
    latency = costs.latency / kernel.stages + costs.step + costs.phased_step * size.is_phased
    loop = steps * (multiply**4 + fetch**4 + (latency / together) ** 4) ** (1 / 4)

    stored = np.minimum(tile_m, size.m) * np.minimum(tile_n, size.n)
    partial_sums = costs.partial_sum * sums
    ends = waves * (costs.tile / together + costs.store * stored + partial_sums * (split_k > 1))
    sharers = np.maximum(1 / waves, 1)  # Of one tile, with Stream-K.
    ends = ends + kernel.stream_k * (costs.stream_k + partial_sums) * np.sqrt(sharers)
    second_pass = costs.second_pass * (split_k > kernel.cluster)
    memory = costs.memory * size.touched_bytes / machine.bytes_per_us
    return ((loop + ends) ** 3 + memory**3) ** (1 / 3) + second_pass + costs.start


def _lines(size: ImplicitProduct, kernel: Traits, costs: Costs) -> Numbers:
    """What one step loads, in whole and aligned lines of 128 bytes."""
    lines = 0.0
    for side, extent, cost, k_major, sharers, loads in (
        (kernel.tile_m, size.m, size.a_line_cost, 1 - size.is_gradient, kernel.cluster_n, 1),
        (kernel.tile_n, size.n, size.b_line_cost, size.b_k_major, kernel.cluster_m, size.taps),
    ):
        inside = np.minimum(side, np.where(k_major, extent, np.ceil(extent / LINE) * LINE))
        each = 1 + costs.ragged_line * (cost - 1) + costs.by_elements * size.by_elements
        outside = costs.outside * (side - inside) * (1 - k_major)
        lines = lines + loads * (inside * each + outside) / sharers**_MULTICAST_GAIN
    return lines * kernel.tile_k * size.element_bytes / _LINE_BYTES
