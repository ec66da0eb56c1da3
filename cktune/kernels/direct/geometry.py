"""How a direct kernel shares one convolution among its threads, and whether it can.

A *tile* is one thread's rectangle of one channel's outputs. In bwd_weight it is a rectangle of dy.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from cktune.kernels.key import DependentLaunch, KernelAlgorithm, KernelKey
from cktune.kernels.patch.geometry import Span, plane_axes
from cktune.kernels.split_k import ADD_SHARED_BYTES
from cktune.model.arch import architecture
from cktune.model.plan import ceil_div
from cktune.model.problem_base import LARGEST_SIZE
from cktune.model.types import Direction
from cktune.ops.conv.problem import Axis, ConvProblem

MOST_TAPS, MOST_OUTPUTS = 64, 32
"""A thread holds a register for each."""
MOST_PAIRS = 256
"""Of one group's input and output channels. Beyond it, matrix instructions are always faster."""

_LARGEST_WINDOW = 512  # The loops over it are unrolled.
_VECTOR_BYTES = 16
_ADJACENT_PAIRS = 32
_RESIDENT_THREADS, _MOST_SLICES = 1024, 512
_LANES_PER_CLOCK, _LINE_BYTES = 128, 128  # A compute unit's, for arithmetic and for its cache.
_START_US, _ROUND_TRIP_US, _SECOND_PASS_US = 1.6, 0.7, 1.8


@dataclass(frozen=True, kw_only=True)
class DirectAlgorithm(KernelAlgorithm):
    dependent_launch: DependentLaunch = DependentLaunch.OFF


DirectKey = KernelKey[DirectAlgorithm]


def _span(axis: Axis, backward: bool, most: int, *, even: bool) -> Span:
    """A tile is one line of the span. If `even`, tiles shrink to share the axis evenly."""
    unit, outputs = (axis.stride, axis.input) if backward else (1, axis.output)
    positions, most = ceil_div(outputs, unit), ceil_div(most, unit)
    each = ceil_div(positions, ceil_div(positions, most)) if even else min(most, positions)
    return Span.of(axis, backward, each, 1)


class Geometry:
    def __init__(self, key: DirectKey, problem: ConvProblem) -> None:
        self.problem, self.arch = problem, architecture(key.arch)
        tile, (rows, columns) = key.algorithm.tile, plane_axes(problem)
        self.backward = problem.direction is Direction.BACKWARD_DATA
        self.gradient = problem.direction is Direction.BACKWARD_WEIGHT
        self.ins, self.outs = (problem.k, problem.c) if self.backward else (problem.c, problem.k)
        self.threads = key.algorithm.wave.m * self.arch.wave_size
        self.high = _span(rows, self.backward, tile.m, even=True)
        self.wide = _span(columns, self.backward, tile.n, even=False)
        self.taps = rows.filter * columns.filter
        self.tiles = problem.n * self.high.patches * self.wide.patches
        """Of one channel."""
        self.in_vector = self._vector(self.ins, self.wide.inputs, self.wide.step)
        self.out_vector = self._vector(self.outs, self.wide.outputs, self.wide.footprint)

        self.pairs = problem.g * problem.c * problem.k
        # With channels last, neighbouring threads take neighbouring channels.
        blocks = ceil_div(self.pairs, _ADJACENT_PAIRS) if problem.channels_last else self.pairs
        self.block_pairs = ceil_div(self.pairs, blocks)
        self.shared_bytes = max(4 * self.taps * (self.threads + 1), ADD_SHARED_BYTES)

    def _pixel_step(self, channels: int) -> int:
        return self.problem.g * channels if self.problem.channels_last else 1

    def _vector(self, channels: int, width: int, step: int) -> int:
        """The most pixels of a row that every thread can access at once."""
        longest = _VECTOR_BYTES // self.problem.dtype.size
        return math.gcd(width, step, longest) if self._pixel_step(channels) == 1 else 1

    @property
    def tasks(self) -> int:
        return self.tiles * (self.pairs if self.gradient else self.problem.g * self.outs)

    @property
    def blocks(self) -> int:
        if self.gradient:
            return ceil_div(self.pairs, self.block_pairs) * self.slices
        return ceil_div(self.tasks, self.threads)

    @cached_property
    def slices(self) -> int:
        """How many blocks share a weight's gradient: enough to fill the GPU, if that pays."""
        blocks = ceil_div(self.pairs, self.block_pairs)
        wanted = self.arch.typical.compute_units * _RESIDENT_THREADS // self.threads
        turns = ceil_div(self.tiles, self.threads // self.block_pairs)
        slices = ceil_div(turns, ceil_div(turns, max(1, min(wanted // blocks, _MOST_SLICES))))
        return min(1, slices, key=self._compute_us)

    def why_not(self) -> str | None:
        problem, high, wide = self.problem, self.high, self.wide
        if problem.c * problem.k > MOST_PAIRS:
            return f"it is for small groups, whose c times k is at most {MOST_PAIRS}"
        if self.taps > MOST_TAPS:
            return f"the filter has {self.taps} taps, and the most is {MOST_TAPS}"
        if high.footprint * wide.footprint > MOST_OUTPUTS:
            return f"with this stride, a thread would have over {MOST_OUTPUTS} outputs"
        if high.window * wide.window > _LARGEST_WINDOW:
            return f"a thread's window would have over {_LARGEST_WINDOW} pixels"
        if self.gradient and self.shared_bytes > (room := self.arch.shared_bytes):
            return f"it would need {self.shared_bytes:,} bytes of shared memory, and has {room:,}"
        reach = math.prod(
            span.axis.input + span.axis.pad + span.axis.pad_right + 2 * MOST_OUTPUTS * span.step
            for span in (high, wide)
        )
        image = problem.g * max(self.ins, self.outs) * reach
        threads = self.blocks * self.threads
        if max(image, threads, 2 * self.tiles, self.pairs * self.taps) > LARGEST_SIZE:
            return "it has too many elements to count in 31 bits"
        return None

    def _accesses(self, channels: int, step: int) -> float:
        """How many of the cache's lines one access of a wave touches."""
        lanes, size = self.arch.wave_size, self.problem.dtype.size
        if (pixel_step := self._pixel_step(channels)) > 1:
            pixels = max(1, lanes / (self.problem.g * self.outs))
            return 1 + pixels * min(step * pixel_step * size / _LINE_BYTES, 1) / 2
        rows = lanes / min(lanes, self.wide.patches)
        apart = min(self.high.step * self.wide.patches * step * size / _LINE_BYTES, 1)
        return max(lanes * step * size / _LINE_BYTES + 0.5, rows * apart)

    @cached_property
    def _task_clocks(self) -> float:
        """How long one thread's tile keeps a compute unit busy: its arithmetic, or its cache."""
        high, wide = self.high, self.wide
        outputs, rows = (
            high.footprint * wide.footprint,
            min(high.window, high.footprint * high.axis.filter),
        )
        products = outputs * self.taps / (math.prod(self.problem.stride) if self.backward else 1)
        loads = rows * ceil_div(wide.window + self.in_vector - 1, self.in_vector)
        weights, repeats = (0, 1) if self.gradient else (self.taps, self.ins)
        stores = outputs / self.out_vector
        each_input = products + rows * wide.window + 2.5 * loads + 2 * weights + 10
        instructions = repeats * each_input + outputs + 2.5 * stores + 30
        lines = repeats * (loads * self._accesses(self.ins, wide.step) + weights)
        store_cost = 1 if self.gradient else 2
        lines += store_cost * stores * self._accesses(self.outs, wide.footprint)
        return math.hypot(instructions / _LANES_PER_CLOCK, lines / self.arch.wave_size)

    def _compute_us(self, slices: int = 1) -> float:
        typical = self.arch.typical
        blocks, turns, trips = ceil_div(self.tasks, self.threads), 1, self.ins
        clocks = self._task_clocks
        if self.gradient:
            blocks = ceil_div(self.pairs, self.block_pairs) * slices
            turns = trips = ceil_div(self.tiles, slices * (self.threads // self.block_pairs))
            clocks = turns * clocks + self.taps / 8
        each_unit = ceil_div(blocks, typical.compute_units) * self.threads
        busy_us = max(each_unit, _LANES_PER_CLOCK * 2) * clocks / typical.clock_mhz
        waiting_us = trips * _ROUND_TRIP_US * max(1, each_unit / _RESIDENT_THREADS)
        return math.hypot(busy_us, waiting_us) + (_SECOND_PASS_US if slices > 1 else 0)

    def microseconds(self, bytes_per_us: float) -> float:
        compute = self._compute_us(self.slices if self.gradient else 1)
        memory = self.problem.bytes_moved / (0.85 * bytes_per_us)
        return _START_US + math.cbrt(compute**3 + memory**3) + 0.5 * self.gradient

    def cost_terms(self) -> list[float]:
        problem, high, wide, typical = self.problem, self.high, self.wide, self.arch.typical
        slices = self.slices if self.gradient else 1
        memory_us = problem.touched_bytes / (1e3 * typical.gb_per_s)
        groups_in_a_wave = min(self.arch.wave_size / self.outs, problem.g)
        channels_in_a_wave = groups_in_a_wave * self.ins if self._pixel_step(self.ins) > 1 else 1
        computed = high.patches * high.footprint * wide.patches * wide.footprint
        ratios = (
            self._compute_us(slices) / memory_us,
            self.blocks * self.threads / (typical.compute_units * _RESIDENT_THREADS),
            self._task_clocks,
            self.in_vector,
            self.out_vector,
            high.footprint,
            wide.footprint,
            high.window * wide.window,
            slices,
            self.ins,
            channels_in_a_wave,
            self._accesses(self.ins, wide.step),
            self._accesses(self.outs, wide.footprint),
            computed / (high.outputs * wide.outputs),
        )
        return [math.log(ratio) for ratio in ratios]


@lru_cache(4096)
def geometry_of(key: DirectKey, problem: ConvProblem) -> Geometry:
    return Geometry(key, problem)
