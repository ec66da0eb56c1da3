"""A convolution as an implicit matrix product: its strides, and the window that kernels decode.

native/common/window.h has the scheme.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from cktune.model.plan import Scalar, ceil_div, int32, round_up, uint32
from cktune.model.types import Direction
from cktune.ops.conv.problem import Axis, ConvProblem
from cktune.ops.gemm.problem import Problem

MatrixProblem = Problem | ConvProblem
"""What the GEMM families run."""


class Strides(NamedTuple):
    """Elements from one line of an operand to the next, and from one batch or group to the next."""

    ld: int
    step: int


def strides_of(problem: MatrixProblem) -> tuple[Strides, ...]:
    """A's, B's and C's."""
    if isinstance(problem, Problem):
        return tuple(Strides(matrix.ld, matrix.batch_step) for matrix in problem.matrices)
    x, y = (Strides(problem.g * channels, channels) for channels in (problem.c, problem.k))
    window = math.prod(problem.filter) * problem.c
    return problem.in_roles(x, Strides(window, problem.k * window), y)


def is_phased(problem: object) -> bool:
    return (
        isinstance(problem, ConvProblem)
        and problem.direction is Direction.BACKWARD_DATA
        and max(problem.stride) > 1
    )


def mean_depth(problem: ConvProblem) -> float:
    """The phases' mean K over the longest one's, which is the product's."""
    if not is_phased(problem):
        return 1.0
    return math.prod(x.filter / x.stride / ceil_div(x.filter, x.tap_period) for x in problem.axes)


class Walk(NamedTuple):
    """One axis of the window, in pixels of the gathered tensor."""

    positions: int
    taps: int
    size: int
    step: int
    origin: int
    reach: int
    corner: int
    """The least of `origin + tap * reach`, over all phases."""
    extent: int
    """From there to the greatest."""

    @classmethod
    def along(cls, axis: Axis, direction: Direction) -> "Walk":
        if direction is not Direction.BACKWARD_DATA:
            start, extent = -axis.pad, axis.span - 1
            return cls(
                axis.output,
                axis.filter,
                axis.input,
                axis.stride,
                start,
                axis.dilation,
                start,
                extent,
            )
        # Pixel i of dx takes tap r from pixel (i + pad - r * dilation) / stride of dy.
        corner = ceil_div(axis.pad - axis.span + 1, axis.stride)
        return cls(
            positions=ceil_div(axis.input, axis.stride),
            taps=ceil_div(axis.filter, axis.tap_period),
            size=axis.output,
            step=1,
            origin=axis.pad,  # With phases, a kernel finds each one's own.
            reach=-axis.dilation // math.gcd(axis.stride, axis.dilation),
            corner=corner,
            extent=ceil_div(axis.pad, axis.stride) - corner,
        )


def walks_of(problem: ConvProblem, halo: int = 0) -> list[Walk]:
    """With a halo, as in native/hopper/halo.h, the innermost axis gets spare positions.

    The zeros that begin one row also serve to end the row before, so fewer are needed.
    """
    *outer, row = (Walk.along(axis, problem.direction) for axis in problem.axes)
    zeros_after = row.corner + row.positions + halo - row.size
    shared_zeros = max(0, min(halo, -row.corner, zeros_after))
    return [*outer, row._replace(positions=row.positions + halo - shared_zeros)]


def gathered_channels(problem: ConvProblem) -> int:
    return problem.k if problem.direction is Direction.BACKWARD_DATA else problem.c


def window_of(problem: MatrixProblem, channel_unit: int = 1, halo: int = 0) -> tuple[Scalar, ...]:
    """The members of a Window, in whose lines each tap's channels are rounded up to the unit."""
    if isinstance(problem, ConvProblem):
        return _window(problem, channel_unit, halo)
    return (uint32(0),)


@lru_cache(64)
def _window(problem: ConvProblem, channel_unit: int, halo: int) -> tuple[Scalar, ...]:
    members: list[Scalar] = []
    length = channels = round_up(gathered_channels(problem), channel_unit)
    for axis, walk in zip(problem.axes, walks_of(problem, halo), strict=True):
        period = axis.tap_period
        written = axis.output if halo and problem.direction is Direction.FORWARD else axis.input
        common, length = axis.stride // period, length * walk.taps
        members += divisors(walk.positions, walk.taps, period)
        members += map(int32, (walk.size, walk.step, walk.origin, walk.reach, axis.filter, 0))
        members += [int32(walk.corner), *divisors(axis.stride, common, max(walk.taps - 1, 1))]
        members += map(int32, (pow(axis.dilation // common, -1, period), axis.pad, written, 0))
    return *members, *divisors(channels, problem.g), uint32(length), uint32(problem.k)


def divisors(*values: int) -> list[Scalar]:
    """The multiplier errs by at most 1 / 2^shift, too little to carry a number under 2^31."""
    shifts = ((value, 31 + (value - 1).bit_length()) for value in values)
    return [uint32(x) for value, shift in shifts for x in (value, 2**shift // value + 1, shift)]
