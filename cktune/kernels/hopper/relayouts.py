"""Which copies a Hopper kernel's convolution gets: how far its channels are padded, and whether an
input is unfolded. The problem alone decides, by a rough estimate of each way on an H100.

TMA needs whole 16-byte vectors, and is over twice as fast on whole, aligned 128-byte lines. So
more padding can pay, above all in a tensor that is copied anyway, or that every tap loads again.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product

from cktune.kernels.hopper.geometry import LINE_BYTES
from cktune.kernels.relayout import Relayout, padded_problem
from cktune.kernels.unfolding import UnfoldedRelayout, Unfolding
from cktune.kernels.window import gathered_channels, is_phased, mean_depth, walks_of
from cktune.model.plan import Slot, ceil_div, round_up
from cktune.model.problem_base import Product
from cktune.model.types import Direction
from cktune.ops.conv.problem import ConvProblem

LINE = LINE_BYTES // 2
"""The channels of one load."""

PASS_US, COPY_COST, UNFOLD_COST = 1.2, 1.4, 1.0
"""A pass's launch, and its time over that of its bytes at the memory's peak rate. The bytes of an
unfolded tensor cost so much more."""

_VECTOR, _SECTOR, _WGMMA_DEPTH = 8, 16, 16
_UNITS = _VECTOR, _SECTOR, LINE
_MARGIN = 1.08  # By which another way must beat the one with the fewest copies.

_COMPUTE_UNITS, _BYTES_PER_US = 132, 3.35e6
_TILES = (256, 64), (128, 128), (128, 256), (64, 192)
_LINE_US, _SUM_US = 1.34e-3, 1.75e-5  # In one step of one tile.
_PHASED_STEP_US, _START_US = 0.3, 3.0


def padded_product(problem: ConvProblem, halo: int = 0) -> Product:
    whole, channels = problem.product, gathered_channels(problem)
    if halo:
        positions = math.prod(walk.positions for walk in walks_of(problem, halo))
        whole = whole._replace(m=problem.n * positions)
    if problem.direction is Direction.BACKWARD_WEIGHT:
        return whole._replace(n=whole.n // channels * round_up(channels, LINE))
    return whole._replace(k=whole.k // channels * round_up(channels, LINE))


def multiplied_share(problem: ConvProblem) -> float:
    """How much of the padded K a kernel with a halo multiplies."""
    channels = gathered_channels(problem)
    return round_up(channels, _WGMMA_DEPTH) / round_up(channels, LINE)


def loaded_channels(relayout: Relayout) -> tuple[int, int]:
    """How many channels lie side by side in A and in B."""
    inner = relayout.inner
    return inner.in_roles(inner.c, relayout.filter_channels, inner.k)[:2]


def line_cost(channels: int) -> float:
    """TMA's time for a tensor's lines, over that for whole ones.

    It is slower where they straddle the cache's lines or sectors, and where it must fill in zeros.
    """
    zeros = 1 - channels / round_up(channels, LINE)
    return 1 + 0.44 * bool(channels % LINE) + 0.95 * bool(channels % _SECTOR) + 0.7 * zeros


def copying_us(relayout: Relayout, bytes_per_us: float) -> float:
    weighed = COPY_COST * relayout.copied_bytes
    if isinstance(relayout, UnfoldedRelayout):
        weighed += UNFOLD_COST * relayout.inner_bytes(relayout.unfolding.slot)
    return PASS_US * relayout.passes + weighed / bytes_per_us


@lru_cache(64)
def relayout_of(problem: ConvProblem, halo: int = 0) -> Relayout:
    plain, *others = relayouts_of(problem, halo)
    time_of = partial(microseconds, halo=halo)
    best = min(others, key=time_of, default=plain)
    return best if _MARGIN * time_of(best) < time_of(plain) else plain


def relayouts_of(problem: ConvProblem, halo: int = 0) -> list[Relayout]:
    """The first has the fewest copies. A halo needs the filter's rows, which unfolding takes."""
    found = [Relayout(problem, *each) for each in _paddings(problem)]
    if halo:
        return found
    most_bytes = microseconds(found[0]) * _BYTES_PER_US / (COPY_COST + UNFOLD_COST)
    for unfolding in _unfoldings(problem):
        if unfolding.unfolded_bytes < most_bytes:
            paddings = _paddings(unfolding.unfolded())
            found += (UnfoldedRelayout(unfolding, *each) for each in paddings)
    return found


def _unfoldings(problem: ConvProblem) -> Iterator[Unfolding]:
    for rank, axis in enumerate(reversed(problem.axes), 1):
        for unfolding in (Unfolding(problem, of_y, rank) for of_y in (False, True)):
            changes_something = axis.filter > 1 or axis.stride > 1
            if changes_something and unfolding.slot is not Slot.C and unfolding.is_possible:
                yield unfolding


def _paddings(problem: ConvProblem) -> Iterator[tuple[ConvProblem, int]]:
    """The problem with its channels padded, and the channels of its w or dw. The least is first.

    TMA fills a line with zeros past a tensor's last channel, but past a group's it would read the
    next group's. A weight gradient is written in whole lines.
    """
    gathered_units = (LINE,) if problem.g > 1 else _UNITS
    c_units, k_units = {
        Direction.FORWARD: (gathered_units, (_VECTOR,)),
        Direction.BACKWARD_DATA: ((_VECTOR,), gathered_units),
        Direction.BACKWARD_WEIGHT: (gathered_units, _UNITS),
    }[problem.direction]
    by_padded_c = {round_up(problem.c, unit): unit for unit in c_units}
    by_padded_k = {round_up(problem.k, unit): unit for unit in k_units}
    for c_unit, k_unit in product(by_padded_c.values(), by_padded_k.values()):
        inner = padded_problem(problem, c_unit, k_unit)
        if problem.direction is not Direction.BACKWARD_WEIGHT and inner.c % LINE:
            yield inner, inner.c
        yield inner, round_up(inner.c, LINE)


def microseconds(relayout: Relayout, halo: int = 0) -> float:
    """With the tile that suits it best, and the work spread evenly."""
    inner = relayout.inner
    m, n, k, batch = padded_product(inner, halo)
    a_cost, b_cost = map(line_cost, loaded_channels(relayout))
    a_cost /= halo + 1
    sum_us = _SUM_US * (multiplied_share(relayout.problem) if halo else 1)
    b_lines = n if inner.direction is Direction.FORWARD else round_up(n, LINE)

    def step_us(tile_m: int, tile_n: int) -> float:
        lines = min(tile_m, round_up(m, LINE)) * a_cost + min(tile_n, b_lines) * b_cost
        each = math.pow((_LINE_US * lines) ** 4 + (sum_us * tile_m * tile_n) ** 4, 1 / 4)
        return each * ceil_div(m, tile_m) * ceil_div(n, tile_n) * batch / _COMPUTE_UNITS

    loop = min(step_us(*tile) for tile in _TILES) * k / LINE
    if is_phased(inner):  # Its K cannot be split.
        loop = max(loop * mean_depth(inner), _PHASED_STEP_US * k / LINE)
    product_us = math.cbrt(loop**3 + (inner.touched_bytes / _BYTES_PER_US) ** 3)
    return _START_US + product_us + copying_us(relayout, _BYTES_PER_US)
