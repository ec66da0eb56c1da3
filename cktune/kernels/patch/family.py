"""The patch family's knobs, source and launch plan."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import product

from cktune.kernels.family import Knob
from cktune.kernels.key import UNIT, DependentLaunch, KernelKey, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.patch.algorithm import PatchAlgorithm, PatchKey
from cktune.kernels.patch.estimate import cost_terms, microseconds, original_microseconds
from cktune.kernels.patch.geometry import Geometry, Span, geometry_of, relayout_of, warp_tile
from cktune.kernels.specialising import assemble, fusion_members
from cktune.kernels.tile.geometry import VECTOR_BYTES, warp_tiles
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.plan import (
    Alignments,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    Slot,
    ceil_div,
    uint32,
)
from cktune.model.source import Source
from cktune.model.types import DIRECTIONS, DataType, Layout
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import CONVOLUTION_TYPES, ConvProblem

_TILES = [Shape(*sides) for sides in product((8, 1, 2, 4, 16), (16, 32, 64), (32, 16, 64, 128))]
_FOOTPRINTS = [Shape(*sides, 1) for sides in ((1, 1), (1, 2), (2, 2), (1, 4), (2, 4))]
_OVERLAPS = DependentLaunch.LATE, DependentLaunch.EARLY, DependentLaunch.OFF
_LARGEST_FOOTPRINT = 16
_ADD_THREADS = 512


class Patch(MatrixFamily[PatchAlgorithm, ConvProblem]):
    """`tile` is the most lines high, lines wide and channels of a patch, and `footprint` the
    positions of the filter that each line covers."""

    name = "patch"
    operations = (CONV,)
    algorithm = PatchAlgorithm
    pipelines = ("patch",)
    is_tiled_product = False
    self_test_groups, self_test_channels = 12, 2

    def runs_on(self, arch: Architecture) -> bool:
        return bool(arch.instructions)

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        return {
            "dtype": CONVOLUTION_TYPES,
            "layout": (Layout.NHWGC, Layout.NWGC),
            "direction": DIRECTIONS,
            "pipeline": self.pipelines,
            "tile": _TILES,
            "footprint": _FOOTPRINTS,
            "wave": [Shape(waves, 1, 1) for waves in (4, 8, 16)],
            "warp": lambda fields: [warp_tile(arch.name, fields["dtype"]) or UNIT],
            "stages": (1, 2),
            "dependent_launch": _OVERLAPS[0 if arch.dependent_launch else -1 :],
        }

    def microseconds(
        self, key: PatchKey, problem: ConvProblem, unit_flops_per_us: float, bytes_per_us: float
    ) -> float:
        return microseconds(geometry_of(key, problem), unit_flops_per_us, bytes_per_us)

    def cost_terms(self, key: PatchKey, problem: ConvProblem) -> list[float]:
        return cost_terms(geometry_of(key, problem))

    def original_microseconds(
        self, key: PatchKey, problem: ConvProblem, unit_flops_per_us: float, bytes_per_us: float
    ) -> float:
        return original_microseconds(geometry_of(key, problem), unit_flops_per_us, bytes_per_us)

    def nominal_problems(self, key: PatchKey) -> list[ConvProblem]:
        return [nominal_convolution(key)]

    def violation(self, key: PatchKey) -> str | None:
        algorithm = key.algorithm
        if algorithm.wave[1:] != (1, 1) or _threads(key) > 1024:
            return "wave counts a block's waves along m alone, and their threads are at most 1024"
        if algorithm.warp != (warp := warp_tile(key.arch, key.signature.dtype)):
            return f"warp is the instruction tile, which for {key.signature.dtype} is {warp}"
        if algorithm.footprint.k != 1 or math.prod(algorithm.footprint) > _LARGEST_FOOTPRINT:
            return f"footprint is high x wide x 1, and at most {_LARGEST_FOOTPRINT} positions"
        if key.signature.layout.rank == 1 and algorithm.footprint.m != 1:
            return "with one axis, a footprint is one high"
        if algorithm.stages not in (1, 2):
            return "stages must be 1 or 2"
        if _dependent(key) and not architecture(key.arch).dependent_launch:
            return f"{key.arch} has no dependent launch"
        return None

    def why_not(self, key: PatchKey, problem: ConvProblem) -> str | None:
        return relayout_of(problem).why_not() or geometry_of(key, problem).why_not()

    def traits(self, key: PatchKey) -> Mapping[str, str]:
        algorithm = key.algorithm
        high, wide, channels = algorithm.tile
        return {
            "Pipeline": "patch: windows are read where they lie in shared memory",
            "Patch": f"up to {high}x{wide} lines of {channels} channels, {algorithm.stages} held",
            "Footprint": f"{algorithm.footprint.m}x{algorithm.footprint.n} positions a line",
            "Waves": str(algorithm.wave.m),
            "Dependent launch": algorithm.dependent_launch,
            "Compiled for": "each convolution. The resources are a depthwise 3x3's",
        }

    def source(self, key: PatchKey, problem: ConvProblem | None) -> Source:
        problem = problem or nominal_convolution(key)
        geometry, algorithm, dtype = geometry_of(key, problem), key.algorithm, problem.dtype
        instruction = warp_tiles(key.arch, dtype)[algorithm.warp]
        constants: dict[str, int | DataType] = {
            "Element": dtype,
            "BElement": dtype,
            "Sum": DataType.FP32,
            "kWaveSize": geometry.arch.wave_size,
            "kWarpSide": algorithm.warp.m,
            "kWarpDepth": algorithm.warp.k,
            "kDepth": algorithm.warp.k,
            "kPlainFma": instruction is None,
            "kInstructionDepth": (instruction or algorithm.warp).k,
            "kDirectCopies": geometry.arch.backend is Backend.CUDA,
            **dict(zip(("kMostHigh", "kMostWide", "kMostChannels"), algorithm.tile, strict=True)),
            "kPositionsHigh": algorithm.footprint.m,
            "kPositionsWide": algorithm.footprint.n,
            "kWaves": geometry.waves,
            "kStages": algorithm.stages,
            "kDependentLaunch": _dependent(key),
            "kReleaseEarly": algorithm.dependent_launch is DependentLaunch.EARLY,
            **_constants(geometry),
        }
        gradient = f"#define CKTUNE_WEIGHT_GRADIENT {geometry.gradient:d}"
        return assemble("patch/convolution.hip", key, problem, constants, gradient)

    def plan(self, key: PatchKey, problem: ConvProblem, alignments: Alignments) -> LaunchPlan:
        plan_for = partial(self._patch_plan, key)
        return relayout_of(problem).plan(plan_for, alignments, dependent=_dependent(key))

    def _patch_plan(
        self, key: PatchKey, problem: ConvProblem, alignments: Alignments
    ) -> LaunchPlan:
        geometry = geometry_of(key, problem)
        a, b, c = (Pointer(slot, each.span_bytes) for slot, each in enumerate(problem.matrices))
        grid, patches = (geometry.sets * geometry.workers, _threads(key)), uint32(geometry.patches)
        dynamic = geometry.arch.backend is Backend.CUDA
        shared_bytes = geometry.shared_bytes if dynamic else 0
        launch = partial(Launch, dependent=_dependent(key))
        alignment = VECTOR_BYTES if geometry.vectors_in or geometry.vectors_out else 1
        if not geometry.gradient:
            arguments = a, b, c, patches, Group(fusion_members(problem))
            only = launch("filter", *grid, arguments, shared_bytes)
            return LaunchPlan((only,), alignment=alignment)
        weights, parts = c.size // problem.dtype.size, geometry.workers * geometry.phases
        partials = Pointer(Slot.WORKSPACE, 4 * parts * weights)
        launches = (
            launch("correlate", *grid, (a, b, partials, patches), shared_bytes),
            launch(
                "add_parts",
                ceil_div(weights, geometry.added_weights),
                _ADD_THREADS,
                (partials, c, uint32(parts), a, b, patches),
                4 * _ADD_THREADS if dynamic else 0,
            ),
        )
        return LaunchPlan(launches, partials.size, alignment)


def nominal_convolution(key: KernelKey) -> ConvProblem:
    """A small depthwise layer, which any legal key can run."""
    signature = key.signature
    size = (4, 16)[-signature.layout.rank :]
    return ConvProblem(
        1, 1, 1, size, 3, g=8, pad=1, direction=signature.direction, dtype=signature.dtype
    )


def _dependent(key: PatchKey) -> bool:
    return key.algorithm.dependent_launch is not DependentLaunch.OFF


def _threads(key: PatchKey) -> int:
    return key.algorithm.wave.m * architecture(key.arch).wave_size


def _constants(geometry: Geometry) -> dict[str, int]:
    high, wide = geometry.high, geometry.wide
    return {
        "kBackwardData": geometry.backward,
        "kChannelsFirst": not geometry.problem.channels_last,
        "kResultsWide": geometry.results_wide,
        "kGroups": geometry.problem.g,
        "kIn": geometry.ins,
        "kOut": geometry.outs,
        "kMerged": geometry.merged,
        "kBundles": geometry.bundles,
        "kSets": geometry.sets,
        "kInPadded": geometry.in_padded,
        "kColumns": geometry.columns,
        "kVectorsIn": geometry.vectors_in,
        "kVectorsOut": geometry.vectors_out,
        "kLinesHigh": high.lines,
        "kLinesWide": wide.lines,
        "kPatchesHigh": high.patches,
        "kPatchesWide": wide.patches,
        "kRepeats": geometry.work.repeats[0],
        "kColumnRepeats": geometry.work.repeats[1],
        "kWindowParts": geometry.window_parts,
        "kColumnParts": geometry.column_parts,
        "kRowPitch": geometry.row_pitch,
        "kStageBytes": geometry.stage_bytes,
        "kResultsAt": geometry.results_at,
        "kResultPitch": geometry.result_pitch,
        "kFiltersAt": geometry.filters_at,
        "kFilterPitch": geometry.filter_pitch,
        "kAddedWeights": geometry.added_weights,
        "kStagesSums": geometry.stages_sums,
        "kSharedBytes": geometry.shared_bytes,
        **span_constants(high, wide),
    }


def span_constants(high: Span, wide: Span) -> dict[str, int]:
    constants = {
        "kInHeight": high.inputs,
        "kInWidth": wide.inputs,
        "kOutHeight": high.outputs,
        "kOutWidth": wide.outputs,
    }
    for letter, span in (("H", high), ("W", wide)):
        for name in ("footprint", "step", "origin", "window"):
            constants[f"k{name.title()}{letter}"] = getattr(span, name)
        for name in ("filter", "stride", "dilation", "pad"):
            constants[f"k{name.title()}{letter}"] = getattr(span.axis, name)
    return constants
