"""The direct family's knobs, source and launch plan."""

from collections.abc import Mapping
from itertools import product

from cktune.kernels.common import alpha_and_beta
from cktune.kernels.direct.geometry import (
    MOST_OUTPUTS,
    DirectAlgorithm,
    DirectKey,
    Geometry,
    geometry_of,
)
from cktune.kernels.family import Knob
from cktune.kernels.key import UNIT, DependentLaunch, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.patch.family import nominal_convolution, span_constants
from cktune.kernels.specialising import assemble, fusion_members
from cktune.kernels.split_k import ADD_THREADS, Split
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.plan import (
    Alignments,
    Argument,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    int64,
    uint32,
)
from cktune.model.problem_base import Product
from cktune.model.source import Source
from cktune.model.types import DIRECTIONS, DataType, Layout
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import CONVOLUTION_TYPES, ConvProblem

_MOST_THREADS = 512
_TILES = [
    Shape(rows, columns, 1)
    for rows, columns in product((8, 1, 2, 4, 16), (2, 1, 4, 8))
    if rows * columns <= MOST_OUTPUTS
]


class Direct(MatrixFamily[DirectAlgorithm, ConvProblem]):
    """`tile` is the most rows and columns of one thread's outputs."""

    name = "direct"
    operations = (CONV,)
    algorithm = DirectAlgorithm
    pipelines = ("direct",)
    is_tiled_product = False
    self_test_groups, self_test_channels = 5, 2

    def runs_on(self, arch: Architecture) -> bool:
        return arch.backend is not Backend.CPU

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        overlaps = [DependentLaunch.LATE] if arch.dependent_launch else []
        return {
            "dtype": CONVOLUTION_TYPES,
            "layout": (Layout.NHWGC, Layout.NWGC),
            "direction": DIRECTIONS,
            "pipeline": self.pipelines,
            "tile": _TILES,
            "wave": [Shape(waves, 1, 1) for waves in (4, 1, 2, 8)],
            "dependent_launch": (*overlaps, DependentLaunch.OFF),
        }

    def microseconds(
        self, key: DirectKey, problem: ConvProblem, unit_flops_per_us: float, bytes_per_us: float
    ) -> float:
        return geometry_of(key, problem).microseconds(bytes_per_us)

    def cost_terms(self, key: DirectKey, problem: ConvProblem) -> list[float]:
        return geometry_of(key, problem).cost_terms()

    def nominal_problems(self, key: DirectKey) -> list[ConvProblem]:
        return [nominal_convolution(key)]

    def violation(self, key: DirectKey) -> str | None:
        algorithm, arch = key.algorithm, architecture(key.arch)
        tile, wave = algorithm.tile, algorithm.wave
        if tile.k != 1 or tile.m * tile.n > MOST_OUTPUTS:
            return f"tile is one thread's rows x columns x 1, and at most {MOST_OUTPUTS} outputs"
        if wave[1:] != (1, 1) or wave.m * arch.wave_size > _MOST_THREADS:
            return (
                f"wave counts a block's waves along m alone, with at most {_MOST_THREADS} threads"
            )
        if algorithm.warp != UNIT:
            return "warp must be 1x1x1, since there is no matrix instruction"
        if algorithm.dependent_launch is DependentLaunch.EARLY:
            return "dependent_launch is late or off"
        if _is_dependent(key) and not arch.dependent_launch:
            return f"{arch.name} has no dependent launch"
        return None

    def why_not(self, key: DirectKey, problem: ConvProblem) -> str | None:
        return geometry_of(key, problem).why_not()

    def traits(self, key: DirectKey) -> Mapping[str, str]:
        algorithm = key.algorithm
        return {
            "Pipeline": "direct: plain FMA from global memory",
            "Each thread": f"up to {algorithm.tile.m}x{algorithm.tile.n} outputs of one channel",
            "Waves": str(algorithm.wave.m),
            "Dependent launch": algorithm.dependent_launch,
            "Compiled for": "each convolution. The resources are a depthwise 3x3's",
        }

    def source(self, key: DirectKey, problem: ConvProblem | None) -> Source:
        problem = problem or nominal_convolution(key)
        geometry, channels_first = geometry_of(key, problem), not problem.channels_last
        high, wide = geometry.high, geometry.wide
        constants: dict[str, int | DataType] = {
            "Element": problem.dtype,
            "Output": problem.dtype,
            "kMostRows": key.algorithm.tile.m,
            "kMostColumns": key.algorithm.tile.n,
            "kThreads": geometry.threads,
            "kWaveSize": geometry.arch.wave_size,
            "kDependentLaunch": _is_dependent(key),
            "kBackwardData": geometry.backward,
            "kChannelsFirst": channels_first,
            "kGroups": problem.g,
            "kIn": geometry.ins,
            "kOut": geometry.outs,
            "kRows": high.footprint,
            "kColumns": wide.footprint,
            "kTilesHigh": high.patches,
            "kTilesWide": wide.patches,
            "kInVector": geometry.in_vector,
            "kOutVector": geometry.out_vector,
            "kBlockPairs": geometry.block_pairs,
            "kSharedBytes": geometry.shared_bytes,
            "kSplitK": 1,
            "kAddThreads": ADD_THREADS,
            **span_constants(high, wide),
        }
        switches = f"#define CKTUNE_WEIGHT_GRADIENT {geometry.gradient:d}\n#define CKTUNE_SPLITS 1"
        path = "direct/convolution.hip"
        return assemble(path, key, problem, constants, switches, channels_first=channels_first)

    def plan(self, key: DirectKey, problem: ConvProblem, alignments: Alignments) -> LaunchPlan:
        geometry, dependent = geometry_of(key, problem), _is_dependent(key)
        tensors = tuple(Pointer(slot, x.span_bytes) for slot, x in enumerate(problem.matrices))
        vector = max(geometry.in_vector, geometry.out_vector)
        alignment = vector * problem.dtype.size if vector > 1 else 1
        if geometry.gradient:
            return _gradient_plan(geometry, tensors, alignment, dependent)
        fusion = Group(fusion_members(problem, channels_first=not problem.channels_last))
        arguments: tuple[Argument, ...] = (*tensors, uint32(geometry.tasks), fusion)
        only = Launch("filter", geometry.blocks, geometry.threads, arguments, dependent=dependent)
        return LaunchPlan((only,), alignment=alignment)


def _gradient_plan(
    geometry: Geometry, tensors: tuple[Pointer, ...], alignment: int, dependent: bool
) -> LaunchPlan:
    """To the pass that adds the slices, dw is one row."""
    problem, weights = geometry.problem, geometry.pairs * geometry.taps
    split = Split(Product(1, weights, geometry.tiles, 1), geometry.blocks, geometry.slices, 1)
    is_dynamic = geometry.arch.backend is Backend.CUDA  # AMD's shared memory is static.
    first = Launch(
        "correlate",
        geometry.blocks,
        geometry.threads,
        (*tensors, split.partials, uint32(geometry.tiles), uint32(geometry.slices)),
        shared_bytes=geometry.shared_bytes if is_dynamic else 0,
        dependent=dependent,
    )
    scalars = *alpha_and_beta(problem), *fusion_members(problem)
    destination = Group((tensors[-1], int64(weights), int64(0), *scalars))
    launches = first, *split.second_pass(destination, is_dynamic, dependent)
    return LaunchPlan(launches, split.workspace_bytes, alignment)


def _is_dependent(key: DirectKey) -> bool:
    return key.algorithm.dependent_launch is not DependentLaunch.OFF
