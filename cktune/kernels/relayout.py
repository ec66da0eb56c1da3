"""Running a convolution as another that suits a kernel: channels last, and padded with zeros.

Passes copy the tensors that differ into the workspace and back. native/common/relayout.h has them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cktune.kernels.window import divisors
from cktune.model.fusion import Spread
from cktune.model.plan import (
    FULL_ALIGNMENT,
    Alignments,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    Slot,
    ceil_div,
    int64,
    round_up,
    uint32,
)
from cktune.model.types import Direction
from cktune.ops.conv.problem import ConvProblem

_THREADS, _TILE_ROWS, _TILE_ROW_BYTES, _VECTOR_BYTES = 256, 128, 64, 16
_SHARED_BYTES = _TILE_ROWS * (_TILE_ROW_BYTES + 4 + 8)
_MOST_TILES = 1 << 23  # Of one tensor. HIP counts a grid in threads, in 32 bits.


class _Axis(NamedTuple):
    """`runs` of `real` elements, each of which grows to `padded`."""

    runs: int
    real: int
    padded: int

    @property
    def real_size(self) -> int:
        return self.runs * self.real

    @property
    def padded_size(self) -> int:
        return self.runs * self.padded


class _Copy(NamedTuple):
    """One tensor. For filters, an image is a filter and a pixel is a tap."""

    images: _Axis
    channels: _Axis
    pixels: int
    element_bytes: int
    channels_first: bool

    @property
    def is_needed(self) -> bool:
        is_padded = any(axis.padded > axis.real for axis in (self.images, self.channels))
        return is_padded or (self.channels_first and min(self.channels.real_size, self.pixels) > 1)

    @property
    def real_bytes(self) -> int:
        return self.images.real_size * self.channels.real_size * self.pixels * self.element_bytes

    @property
    def padded_bytes(self) -> int:
        return self._rows * self.channels.padded_size * self.element_bytes

    @property
    def tiles(self) -> int:
        return ceil_div(self._rows, _TILE_ROWS) * self._tiles_across

    @property
    def _tiles_across(self) -> int:
        return ceil_div(self.channels.padded_size, 1 << self._width_bits)

    @property
    def _rows(self) -> int:
        return self.images.padded_size * self.pixels

    @property
    def _width_bits(self) -> int:
        row_bytes = self.channels.padded_size * self.element_bytes
        width = min(max(row_bytes, _VECTOR_BYTES), _TILE_ROW_BYTES) // self.element_bytes
        return (width - 1).bit_length()

    def argument(self, slot: int, offset: int) -> Group:
        """`offset` is where the padded tensor lies in the workspace."""
        channels = self.channels.real_size
        pixel_step, channel_step = (1, self.pixels) if self.channels_first else (channels, 1)
        steps = channels * self.pixels, pixel_step, channel_step
        return Group(
            (
                Pointer(slot, self.real_bytes),
                Pointer(Slot.WORKSPACE, self.padded_bytes, offset),
                *(int64(step * self.element_bytes) for step in steps),
                uint32(self.images.real),
                *divisors(self.images.padded),
                uint32(self.channels.real),
                *divisors(self.channels.padded, self.pixels, self._tiles_across),
                *map(uint32, (self._rows, self.channels.padded_size, self._width_bits)),
            )
        )


class Relayout:
    """`inner` is the convolution that the kernel runs in place of `problem`."""

    def __init__(self, problem: ConvProblem, inner: ConvProblem, dw_channels: int = 0) -> None:
        """A kernel that writes dw with more channels than it reads from x gives `dw_channels`."""
        self.problem, self.inner = problem, inner
        is_gradient = problem.direction is Direction.BACKWARD_WEIGHT
        filter_channels = dw_channels if is_gradient and dw_channels else inner.c
        self._copies = {
            slot: copy for slot, copy in self._tensors(filter_channels).items() if copy.is_needed
        }

    @classmethod
    def padded(cls, problem: ConvProblem, c_unit: int = 1, k_unit: int = 1) -> "Relayout":
        """To channels last, with each group's channels rounded up to these multiples."""
        return cls(problem, padded_problem(problem, c_unit, k_unit))

    def _tensors(self, filter_channels: int) -> dict[int, _Copy]:
        problem, inner = self.problem, self.inner
        first = problem.channels_last != inner.channels_last

        def copy(images: _Axis, channels: _Axis, pixels: tuple[int, ...]) -> _Copy:
            return _Copy(images, channels, math.prod(pixels), problem.dtype.size, first)

        batch, filters = _Axis(problem.n, 1, 1), _Axis(problem.g, problem.k, inner.k)
        x = copy(batch, _Axis(problem.g, problem.c, inner.c), problem.input)
        w = copy(filters, _Axis(1, problem.c, filter_channels), problem.filter)
        y = copy(batch, filters, problem.output)
        tensors: dict[int, _Copy] = dict(enumerate(problem.in_roles(x, w, y)))
        for name in problem.fusion.tensors if problem.fusion else ():
            slot, spread = problem.operand(name).slot, Spread.of(name)
            if spread is Spread.FULL:
                tensors[slot] = y
            elif spread is Spread.ROW:
                tensors[slot] = copy(_Axis(1, 1, 1), filters, ())
        return tensors

    @property
    def copied_bytes(self) -> int:
        """What the passes read and write."""
        return sum(copy.real_bytes + copy.padded_bytes for copy in self._copies.values())

    @property
    def passes(self) -> int:
        writes_output = Slot.C in self._copies
        return ceil_div(len(self._copies) - writes_output, 2) + writes_output

    def why_not(self) -> str | None:
        too_many_tiles = any(copy.tiles >= _MOST_TILES for copy in self._copies.values())
        if too_many_tiles or (self._copies and not self.inner.is_valid()):
            return "its tensors are too large to copy into channels last, with padding"
        return None

    def plan(
        self,
        plan_for: Callable[[ConvProblem, Alignments], LaunchPlan],
        alignments: Alignments,
        *,
        on_host: bool = False,
        dependent: bool = False,
    ) -> LaunchPlan:
        """The plan that `plan_for` gives the inner problem, between the passes."""
        copies = self._copies
        aligned = (FULL_ALIGNMENT if slot in copies else x for slot, x in enumerate(alignments))
        inner = plan_for(self.inner, tuple(aligned))
        if not copies:
            return inner
        end, places, arguments = inner.workspace_bytes, {}, {}
        for slot, copy in copies.items():
            start = round_up(end, FULL_ALIGNMENT)
            end = start + copy.padded_bytes
            places[slot] = int(Slot.WORKSPACE), start
            arguments[slot] = copy.argument(slot, start)

        threads, shared_bytes = (1, 0) if on_host else (_THREADS, _SHARED_BYTES)
        launch = partial(Launch, shared_bytes=shared_bytes, dependent=dependent)
        inputs = [slot for slot in copies if slot != Slot.C]
        launches = []
        for index in range(0, len(inputs), 2):
            pair = inputs[index : index + 2]  # A tensor by itself is named twice.
            blocks = sum(copies[slot].tiles for slot in pair)
            values = arguments[pair[0]], arguments[pair[-1]], uint32(copies[pair[0]].tiles)
            launches.append(launch("relayout_inputs", blocks, threads, values))
        launches += inner.moved(places).launches
        if Slot.C in copies:
            blocks, output = copies[Slot.C].tiles, (arguments[Slot.C],)
            launches.append(launch("relayout_output", blocks, threads, output))
        alignment = 1 if {Slot.A, Slot.B, Slot.C} <= copies.keys() else inner.alignment
        return LaunchPlan(tuple(launches), end, alignment)


def padded_problem(problem: ConvProblem, c_unit: int, k_unit: int) -> ConvProblem:
    c, k = round_up(problem.c, c_unit), round_up(problem.k, k_unit)
    if problem.channels_last and (c, k) == (problem.c, problem.k):
        return problem
    return replace(problem.with_channels_last(), c=c, k=k)
