"""Depthwise convolutions on the CPU. `tile` is a block's pixels by its channels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from cktune.kernels.common import alpha_and_beta, layout_knobs
from cktune.kernels.family import Knob
from cktune.kernels.key import UNIT, KernelAlgorithm, KernelKey, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.relayout import Relayout
from cktune.kernels.specialising import assemble, fusion_members
from cktune.kernels.window import window_of
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.plan import (
    Alignments,
    Argument,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    Slot,
    ceil_div,
    int64,
)
from cktune.model.source import Source
from cktune.model.types import DataType, Direction
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import ConvProblem

_MOST_TAPS = 1024
_TAP_BYTES = 24  # A Tap of native/common/window.h, in 3-D.
_WIDTHS = 64, 32, 16
_VECTORS_OF_OVERHEAD = 3  # What finding a tap's pixel costs, in multiply-adds of a vector.


class CpuDepthwise(MatrixFamily[KernelAlgorithm, ConvProblem]):
    name = "cpu_depthwise"
    operations = (CONV,)
    algorithm = KernelAlgorithm
    pipelines = ("depthwise",)
    is_tiled_product = False
    self_test_groups, self_test_channels = 37, 1

    def runs_on(self, arch: Architecture) -> bool:
        return arch.backend is Backend.CPU

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        return {
            "dtype": (DataType.FP32, DataType.FP16, DataType.BF16),
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "tile": [Shape(*sides, 1) for sides in product((256, 1024), _WIDTHS)],
        }

    def violation(self, key: KernelKey) -> str | None:
        algorithm = key.algorithm
        if algorithm.tile.n not in _WIDTHS or algorithm.tile.k != 1:
            return "tile is pixels x channels x 1, with 16, 32 or 64 channels"
        if (algorithm.wave, algorithm.warp) != (UNIT, UNIT):
            return "wave and warp must be 1x1x1, since one thread computes a whole tile"
        return None

    def why_not(self, key: KernelKey, problem: ConvProblem) -> str | None:
        if (problem.c, problem.k) != (1, 1):
            return "it is for depthwise layers, whose groups have one channel and one filter"
        if (taps := math.prod(problem.filter)) > _MOST_TAPS:
            return f"the filter has {taps} taps, and the most is {_MOST_TAPS}"
        return Relayout.padded(problem).why_not()

    def microseconds(
        self, key: KernelKey, problem: ConvProblem, unit_flops_per_us: float, bytes_per_us: float
    ) -> float:
        width, arch = key.algorithm.tile.n, architecture(key.arch)
        lanes = ceil_div(problem.g, width) * (width + _VECTORS_OF_OVERHEAD * arch.vector_bytes / 4)
        threads = min(arch.typical.compute_units, _blocks(key, problem))
        multiply = problem.flops * lanes / problem.g / (threads * unit_flops_per_us)
        return multiply + problem.bytes_moved / bytes_per_us

    def nominal_problems(self, key: KernelKey) -> Sequence[ConvProblem]:
        (dense,) = super().nominal_problems(key)
        assert isinstance(dense, ConvProblem)
        return [replace(dense, g=dense.c, c=1, k=1)]

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        return {
            "Pipeline": "depthwise: a vector holds neighbouring channels, and nothing is packed"
        }

    def source(self, key: KernelKey, problem: ConvProblem | None) -> Source:
        signature, tile = key.signature, key.algorithm.tile
        constants: dict[str, int | DataType] = {
            "Element": signature.dtype,
            "Result": signature.dtype,
            "kARowMajor": signature.product_layout.a_row_major,
            "kBRowMajor": signature.product_layout.b_row_major,
            "kLanes": architecture(key.arch).vector_bytes // 4,
            "kRows": tile.m,
            "kColumns": tile.n,
            "kMostTaps": _MOST_TAPS,
            "kSplitK": 1,
            "kScratchBytes": _scratch_bytes(key),
        }
        return assemble("cpu/depthwise.cpp", key, problem, constants)

    def plan(self, key: KernelKey, problem: ConvProblem, alignments: Alignments) -> LaunchPlan:
        return Relayout.padded(problem).plan(partial(_plan, key), alignments, on_host=True)


def _plan(key: KernelKey, problem: ConvProblem, alignments: Alignments) -> LaunchPlan:
    is_backward_weight = problem.direction is Direction.BACKWARD_WEIGHT
    positions = problem.product.k if is_backward_weight else problem.product.m
    sizes = map(int64, (positions, problem.g, math.prod(problem.filter)))
    output = Pointer(Slot.C), int64(problem.g), int64(1)
    arguments: tuple[Argument, ...] = (
        Pointer(Slot.A),
        Pointer(Slot.B),
        *sizes,
        Group((*output, *alpha_and_beta(problem), *fusion_members(problem))),
        Group(window_of(problem)),
    )
    blocks = _blocks(key, problem)
    return LaunchPlan((Launch("depthwise", blocks, 1, arguments, _scratch_bytes(key)),))


def _blocks(key: KernelKey, problem: ConvProblem) -> int:
    """In bwd_weight M is 1, so a block sums over all the pixels."""
    tile, (m, _, _, batch) = key.algorithm.tile, problem.product
    phases = batch // problem.g
    return phases * ceil_div(m, tile.m) * ceil_div(problem.g, tile.n)


def _scratch_bytes(key: KernelKey) -> int:
    return _MOST_TAPS * (4 * key.algorithm.tile.n + _TAP_BYTES)
