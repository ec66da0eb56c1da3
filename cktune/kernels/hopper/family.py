"""The Hopper family's knobs and source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

from cktune.kernels.common import (
    b_types,
    has_block_scales,
    layout_knobs,
    scaled_output_types,
    stream_k_choices,
    why_not_scalars,
)
from cktune.kernels.family import CostTraits, Fields, Knob
from cktune.kernels.hopper.algorithm import HopperAlgorithm, HopperKey, HopperPipeline
from cktune.kernels.hopper.config import choices_struct
from cktune.kernels.hopper.convolution import why_not_convolution
from cktune.kernels.hopper.geometry import LINE_BYTES, WGMMA_M, Geometry, oriented
from cktune.kernels.hopper.plan import MOST_RESIDENT, plan_of, product_of, tiles_of
from cktune.kernels.hopper.relayouts import relayout_of
from cktune.kernels.hopper.tma_operands import LARGEST_COORDINATE
from cktune.kernels.hopper.weight_blocks import BLOCK_DEPTH
from cktune.kernels.hopper.wgmma import PTX_TYPES
from cktune.kernels.key import UNIT, DependentLaunch, Epilogue, Scheduler, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.specialising import assemble
from cktune.kernels.window import MatrixProblem
from cktune.model.arch import Architecture, architecture
from cktune.model.plan import Alignments, LaunchPlan, ceil_div
from cktune.model.problems import AnyProblem
from cktune.model.source import Source
from cktune.model.types import DataType, Layout
from cktune.model.weights import ACTIVATION_TYPES, WeightFormat
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import SCALE_NAMES, Problem, gemm_of
from cktune.wording import counted

# TMA loads misaligned lines so slowly that it can pay to share each among more than two blocks.
_CLUSTERS = tuple(
    Shape(m, n, 1)
    for m, n in ((1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (1, 3), (4, 1), (1, 4), (4, 2), (2, 4))
)


class Hopper(MatrixFamily[HopperAlgorithm, MatrixProblem]):
    name = "hopper"
    operations = GEMM, CONV
    algorithm = HopperAlgorithm
    pipelines = tuple(HopperPipeline)
    optional_knobs = ("halo",)
    self_test_channels = 64

    def runs_on(self, arch: Architecture) -> bool:
        return arch.name == "sm90"

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        return {
            "dtype": tuple(PTX_TYPES) if op == GEMM else (DataType.FP16, DataType.BF16),
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "b_dtype": _b_types,
            "out_dtype": partial(scaled_output_types, op),
            "tile": _tile_choices,
            "swap": _swaps,
            "wave": _waves,
            "warp": _warps,
            "scheduler": _schedulers,
            "split_k": (1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 44, 64, 128),
            "epilogue": _epilogues,
            "persistent": lambda fields: (True, False) if fields["split_k"] == 1 else (False,),
            "stream_k": stream_k_choices,
            "cluster": _CLUSTERS,
            "placed": _placements,
            "stages": (0, 2, 3, 4, 5, 6, 8),
            "dependent_launch": _overlaps,
            "prefetch": partial(_prefetches, op),
            **({"halo": (0, 2, 4, 6)} if op == CONV else {}),
        }

    def cost_traits(self, key: HopperKey) -> CostTraits:
        geometry = Geometry(key)
        fitting = architecture(key.arch).shared_bytes // geometry.shared_bytes
        is_small = geometry.consumers == 1 or (geometry.quantised and geometry.threads < 384)
        alone = key.algorithm.persistent or not is_small
        resident = 1 if alone else min(fitting, 2)
        traits = CostTraits(1.0, geometry.cluster_blocks, resident, geometry.stages, packs=1)
        traits = traits._replace(
            instruction_width=geometry.columns,
            swapped=int(geometry.swap),
            halo=geometry.halo,
        )
        if not geometry.transposes_rows:
            return traits
        return traits._replace(transposes_b=1) if geometry.swap else traits._replace(transposes_a=1)

    def violation(self, key: HopperKey) -> str | None:
        return Geometry(key).violation()

    def why_not(self, key: HopperKey, problem: MatrixProblem) -> str | None:
        algorithm, slices = key.algorithm, key.signature.split_k
        if isinstance(problem, ConvProblem) and (reason := why_not_convolution(key, problem)):
            return reason
        if has_block_scales(problem) and (reason := _why_not_block_scales(key, problem)):
            return reason
        m, n, k, _ = product = product_of(problem, algorithm.halo)
        if (steps := ceil_div(k, algorithm.tile.k)) < slices:
            return f"K = {k} is too short for {slices} slices of {algorithm.tile.k}"
        streamed_steps = 2 * MOST_RESIDENT * steps if algorithm.stream_k else 0
        if max(m, n, k, streamed_steps, tiles_of(key, product) * slices) > LARGEST_COORDINATE:
            return "it is too large for TMA's 32-bit coordinates"
        return why_not_scalars(problem)

    def nominal_problems(self, key: HopperKey) -> Sequence[AnyProblem]:
        if key.algorithm.halo:
            return [self.self_test_convolution(key)]
        return super().nominal_problems(key)

    def self_test_convolution(self, key: HopperKey) -> ConvProblem:
        problem, halo = super().self_test_convolution(key), key.algorithm.halo
        return replace(problem, filter=(*problem.filter[:-1], halo + 1)) if halo else problem

    def traits(self, key: HopperKey) -> Mapping[str, str]:
        geometry, algorithm = Geometry(key), key.algorithm
        sharing = "take tiles in turn" if geometry.pingpong else "share each tile"
        consumers = counted(geometry.consumers, "consumer warpgroup", f"warpgroups that {sharing}")
        store = (
            "TMA stores from shared memory" if geometry.staged_store else "stores from registers"
        )
        instruction = f"wgmma 64x{geometry.columns}x{geometry.instruction_depth}"
        if geometry.swap:
            instruction += ", operands swapped"
        if geometry.quantised:
            instruction += ", weights dequantised in registers"
        if geometry.transposes_rows:
            instruction += ", rows transposed in registers"
        if key.signature.dtype.is_float8:
            instruction += ", summed in fp32 every 128 of K"
        if geometry.halo:
            instruction += f", {geometry.halo + 1} taps from each load of pixels"
        grid = "persistent" if algorithm.persistent else "a block for each tile"
        if algorithm.stream_k:
            grid += ", Stream-K"
        if algorithm.placed:
            grid += ", neighbouring tiles placed in one GPC"
        return {
            "Pipeline": f"{algorithm.pipeline}: TMA fills {geometry.stages} stages",
            "Waves": f"one producer, and {consumers}",
            "Instruction": instruction,
            "Epilogue": f"{algorithm.epilogue}: {store}",
            "Multicast": f"{algorithm.cluster.m}x{algorithm.cluster.n} blocks",
            "Grid": grid,
            "Dependent launch": algorithm.dependent_launch,
            "Steps prefetched": str(algorithm.prefetch),
        }

    def source(self, key: HopperKey, problem: MatrixProblem | None) -> Source:
        geometry = Geometry(key, has_block_scales(problem))
        layout = key.signature.product_layout
        # A convolution's loaders, which other families share, tell its direction from these.
        constants = {"kARowMajor": layout.a_row_major, "kBRowMajor": layout.b_row_major}
        passes = (  # Only the preprocessor can leave a whole kernel out.
            f"#define CKTUNE_SPLIT_IN_MEMORY {geometry.split_in_memory:d}\n"
            f"#define CKTUNE_TRANSPOSES {geometry.transposes:d}\n"
            f"#define CKTUNE_HALO {geometry.halo}\n"
            f"#define CKTUNE_QUANTISED_WEIGHTS {geometry.quantised:d}\n"
        )
        if geometry.block_scaled:
            passes += "#define CKTUNE_BLOCK_SCALED\n"
        generated = passes + choices_struct(geometry, _weight_format(key, problem))
        relayout = relayout_of(problem, geometry.halo) if isinstance(problem, ConvProblem) else None
        return assemble("hopper/gemm.hip", key, problem, constants, generated, relayout=relayout)

    def plan(self, key: HopperKey, problem: MatrixProblem, alignments: Alignments) -> LaunchPlan:
        return plan_of(Geometry(key, has_block_scales(problem)), problem, alignments)


def _weight_format(key: HopperKey, problem: MatrixProblem | None) -> WeightFormat | None:
    if not key.signature.b_dtype.is_four_bit:
        return None
    if not isinstance(problem, Problem):
        problem = gemm_of(key.variant, *key.algorithm.tile)
    return problem.weight_format


def _why_not_block_scales(key: HopperKey, problem: MatrixProblem) -> str | None:
    if any(math.prod(problem.operand(x).tensor.shape) > LARGEST_COORDINATE for x in SCALE_NAMES):
        return "it has too many block scales for 32-bit indices"
    return Geometry(key, block_scaled=True).why_not_block_scales()


def _b_types(fields: Fields) -> list[DataType]:
    takes_weights = fields["dtype"] in ACTIVATION_TYPES and fields["layout"] is Layout.RCR
    return [*b_types(fields), *([DataType.INT4, DataType.MXFP4] if takes_weights else [])]


def _swaps(fields: Fields) -> tuple[bool, ...]:
    if fields["b_dtype"].is_four_bit:
        return (True,)
    return (True, False) if fields["tile"].m % WGMMA_M else (False, True)


def _tile_choices(fields: Fields) -> Sequence[Shape]:
    tiles = _tiles(LINE_BYTES // fields["dtype"].size)
    if fields["b_dtype"].is_four_bit:
        return [tile for tile in tiles if tile.k == BLOCK_DEPTH and tile.n % WGMMA_M == 0]
    return tiles


@cache
def _tiles(line: int) -> tuple[Shape, ...]:
    sides = product((64, 128, 192, 256), (8, *range(16, 257, 16)), (line, 2 * line, 4 * line))
    both_ways = (oriented(Shape(*side), swap) for side in sides for swap in (False, True))
    return tuple(dict.fromkeys([Shape(128, 128, line), *both_ways]))


def _tile(fields: Fields) -> Shape:
    return oriented(fields["tile"], fields["swap"])


def _waves(fields: Fields) -> list[Shape]:
    rows, columns, _ = _tile(fields)
    waves = [Shape(count, 1, 1) for count in {128: (2,), 192: (3,), 256: (2,)}.get(rows, ())]
    waves.append(UNIT)
    if rows == WGMMA_M and columns >= 128:
        # fp8 needs a second warpgroup, to multiply while the first adds.
        waves.insert(0 if fields["dtype"].is_float8 and columns % 16 == 0 else 1, Shape(1, 2, 1))
    if fields["pipeline"] is HopperPipeline.PINGPONG:
        waves = [UNIT]
    return [oriented(wave, fields["swap"]) for wave in waves]


def _warps(fields: Fields) -> list[Shape]:
    columns = max(1, _tile(fields).n // oriented(fields["wave"], fields["swap"]).n)
    return [oriented(Shape(WGMMA_M, columns, 32 // fields["dtype"].size), fields["swap"])]


def _schedulers(fields: Fields) -> list[Scheduler]:
    if fields["dtype"].is_float8:
        return [Scheduler.AUTO, Scheduler.INTERWAVE]
    return [Scheduler.AUTO]


def _epilogues(fields: Fields) -> tuple[Epilogue, ...]:
    if fields["split_k"] > 8 or _tile(fields).n < 16:
        return (Epilogue.DEFAULT,)
    if fields["split_k"] > 1:
        return Epilogue.DEFAULT, Epilogue.CSHUFFLE
    return Epilogue.CSHUFFLE, Epilogue.DEFAULT


def _placements(fields: Fields) -> tuple[bool, ...]:
    able = fields["persistent"] and not fields["stream_k"] and fields["cluster"] == UNIT
    return (False, True) if able else (False,)


def _overlaps(fields: Fields) -> tuple[DependentLaunch, ...]:
    overlapping = () if fields["placed"] else (DependentLaunch.LATE, DependentLaunch.EARLY)
    return *overlapping, DependentLaunch.OFF


def _prefetches(op: str, fields: Fields) -> tuple[int, ...]:
    able = op == GEMM and not fields["placed"]
    return (0, 1, 2, 3, 4, 6, 8, 16) if able else (0,)
