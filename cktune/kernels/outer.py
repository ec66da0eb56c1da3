"""The outer family: a GEMM with a very short K, with no shared memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from cktune.kernels.common import alpha_and_beta, layout_knobs, output_types
from cktune.kernels.family import CostTraits, Fields, Knob, SelfTest
from cktune.kernels.key import DependentLaunch, KernelAlgorithm, KernelKey, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.specialising import assemble, fusion_members
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.plan import (
    Alignments,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    ceil_div,
    int64,
    uint32,
)
from cktune.model.source import Source
from cktune.model.types import DataType
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import Problem

LONGEST_K = 64
"""Beyond this the other families are always far faster."""

_MOST_THREADS, _MOST_GRID_THREADS = 512, 2**32 - 1  # HIP counts a grid in threads, in 32 bits.
_LARGEST_OWN_SIDE = _DEEPEST_STEP = 8
_MOST_SUMS = 32
_USUAL_THREADS = 128
_TILES = [
    Shape(m, n, k)
    for k, m, n in product((1, 2, 4, 8), (16, 4, 8, 32, 64, 128, 256), (256, 1, 8, 32, 64, 128))
    if _USUAL_THREADS <= m * n <= _USUAL_THREADS * _MOST_SUMS
]


@dataclass(frozen=True, kw_only=True)
class OuterAlgorithm(KernelAlgorithm):
    dependent_launch: DependentLaunch = DependentLaunch.OFF


OuterKey = KernelKey[OuterAlgorithm]


class Outer(MatrixFamily[OuterAlgorithm, Problem]):
    """`warp` is the rows and adjacent columns of one thread, and `wave` m counts the waves."""

    name = "outer"
    operations = (GEMM,)
    algorithm = OuterAlgorithm
    pipelines = ("outer",)

    def runs_on(self, arch: Architecture) -> bool:
        return arch.backend is not Backend.CPU

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        dtypes = [DataType.FP16, DataType.BF16, DataType.FP32]
        if arch.backend is Backend.CUDA:
            dtypes.append(DataType.TF32)
        overlaps = [DependentLaunch.LATE] if arch.dependent_launch else []
        return {
            "dtype": dtypes,
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "out_dtype": partial(output_types, op),
            "tile": _TILES,
            "warp": _thread_tiles,
            "wave": lambda fields: [_waves(arch, fields["tile"], fields["warp"])],
            "dependent_launch": (*overlaps, DependentLaunch.OFF),
        }

    def cost_traits(self, key: OuterKey) -> CostTraits:
        """It is estimated as a multistage kernel: both are bound by latency and by their stores."""
        resident = 32 // key.algorithm.wave.m
        return CostTraits(
            0.8, resident=resident, stages=2, multistage=1, most_resident=resident, unstaged=1
        )

    def violation(self, key: OuterKey) -> str | None:
        algorithm, arch = key.algorithm, architecture(key.arch)
        tile, warp = algorithm.tile, algorithm.warp
        if any(side & (side - 1) for side in (*tile, *warp)) or tile.k > _DEEPEST_STEP:
            return f"tile and warp must be powers of two, and tile k at most {_DEEPEST_STEP}"
        if max(warp) > _LARGEST_OWN_SIDE or warp.m * warp.n > _MOST_SUMS or warp.k != 1:
            return (
                f"warp is one thread's part of the tile: at most {_LARGEST_OWN_SIDE} a side, "
                f"at most {_MOST_SUMS} in all, and 1 deep"
            )
        if warp.m > tile.m or warp.n > tile.n:
            return "the tile must be a multiple of warp"
        if not arch.wave_size <= _threads(tile, warp) <= _MOST_THREADS:
            return f"tile over warp gives the threads, from {arch.wave_size} to {_MOST_THREADS}"
        if algorithm.wave != (waves := _waves(arch, tile, warp)):
            return f"wave follows from tile and warp, and is {waves}"
        if algorithm.dependent_launch is DependentLaunch.EARLY:
            return "dependent_launch is late or off"
        if _is_dependent(key) and not arch.dependent_launch:
            return f"{arch.name} has no dependent launch"
        return None

    def why_not(self, key: OuterKey, problem: Problem) -> str | None:
        if problem.k > LONGEST_K:
            return f"it is for a short K, of at most {LONGEST_K}"
        tile = key.algorithm.tile
        blocks = ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n) * problem.batch
        if blocks * _threads(tile, key.algorithm.warp) > _MOST_GRID_THREADS:
            return "it has too many tiles for one grid"
        return None

    def self_test(self, op: str) -> SelfTest:
        return SelfTest(self.name, 3)

    def traits(self, key: OuterKey) -> Mapping[str, str]:
        algorithm = key.algorithm
        return {
            "Pipeline": f"outer: plain FMA from global memory, {algorithm.tile.k} of K at a time",
            "Each thread": f"{algorithm.warp.m} rows of {algorithm.warp.n} adjacent columns",
            "Dependent launch": algorithm.dependent_launch,
        }

    def source(self, key: OuterKey, problem: Problem | None) -> Source:
        signature, tile, warp = key.signature, key.algorithm.tile, key.algorithm.warp
        constants: dict[str, int | DataType] = {
            "Element": signature.dtype,
            "Output": signature.out_dtype,
            "kARowMajor": signature.layout.a_row_major,
            "kBRowMajor": signature.layout.b_row_major,
            "kRows": tile.m,
            "kColumns": tile.n,
            "kDepth": tile.k,
            "kOwnRows": warp.m,
            "kOwnColumns": warp.n,
            "kWaveSize": architecture(key.arch).wave_size,
            "kDependentLaunch": _is_dependent(key),
        }
        return assemble("outer/gemm.hip", key, problem, constants)

    def plan(self, key: OuterKey, problem: Problem, alignments: Alignments) -> LaunchPlan:
        tile = key.algorithm.tile
        down, across = ceil_div(problem.m, tile.m), ceil_div(problem.n, tile.n)
        a, b, c = (
            (Pointer(slot, matrix.span_bytes), int64(matrix.ld), int64(matrix.batch_step))
            for slot, matrix in enumerate(problem.matrices)
        )
        destination = Group((*c, *alpha_and_beta(problem), *fusion_members(problem)))
        sizes = Group(tuple(map(uint32, (problem.m, problem.n, problem.k, down, across))))
        launch = Launch(
            "gemm",
            down * across * problem.batch,
            _threads(tile, key.algorithm.warp),
            (Group(a), Group(b), destination, sizes),
            dependent=_is_dependent(key),
        )
        return LaunchPlan((launch,))


def _is_dependent(key: OuterKey) -> bool:
    return key.algorithm.dependent_launch is not DependentLaunch.OFF


def _threads(tile: Shape, warp: Shape) -> int:
    return tile.m * tile.n // (warp.m * warp.n)


def _waves(arch: Architecture, tile: Shape, warp: Shape) -> Shape:
    return Shape(max(1, _threads(tile, warp) // arch.wave_size), 1, 1)


def _thread_tiles(fields: Fields) -> Sequence[Shape]:
    """First those that give the usual block. Among them 16-byte stores, then single elements."""
    tile, vector = fields["tile"], 16 // fields["out_dtype"].size
    warps = [Shape(m, n, 1) for n in (vector, 1, 2) for m in (1, 2, 4, 8) if m * n <= _MOST_SUMS]
    fitting = [warp for warp in warps if warp.m <= tile.m and warp.n <= tile.n]
    return sorted(fitting, key=lambda warp: _threads(tile, warp) != _USUAL_THREADS)
