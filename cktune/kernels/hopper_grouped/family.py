"""The grouped Hopper family's knobs and source."""

from collections.abc import Mapping, Sequence
from itertools import product

from cktune.kernels.common import spell_instance
from cktune.kernels.experts import samples
from cktune.kernels.experts.gate import gate_function
from cktune.kernels.family import Family, Fields, Knob, SelfTest
from cktune.kernels.hopper.config import struct_of
from cktune.kernels.hopper.geometry import WGMMA_M
from cktune.kernels.hopper.tma_operands import LARGEST_COORDINATE
from cktune.kernels.hopper.weight_blocks import BLOCK_DEPTH, weight_choices
from cktune.kernels.hopper.wgmma import Wgmma
from cktune.kernels.hopper_grouped.estimate import microseconds
from cktune.kernels.hopper_grouped.geometry import (
    DEPTHS,
    Geometry,
    GroupedAlgorithm,
    GroupedKey,
    GroupedPipeline,
)
from cktune.kernels.hopper_grouped.plan import expert_layer_plan, grouped_plan
from cktune.kernels.key import UNIT, DependentLaunch, Shape
from cktune.model.arch import Architecture, architecture
from cktune.model.operation_registry import operation_named
from cktune.model.plan import Alignments, LaunchPlan, ceil_div
from cktune.model.routed_problem import RoutedProblem
from cktune.model.source import Source
from cktune.model.types import DataType, Layout
from cktune.ops.grouped import GROUPED
from cktune.ops.grouped.problem import GroupedProblem
from cktune.ops.moe import MOE
from cktune.ops.moe.problem import MoeProblem
from cktune.wording import counted

EitherProblem = GroupedProblem | MoeProblem

_VECTOR = 8  # Elements in 16 bytes.
_TOKENS = 128, 8, 16, 24, 32, 48, 64, 80, 96, 112, 144, 160, 176, 192, 208, 256


class HopperGrouped(Family[GroupedAlgorithm, EitherProblem]):
    name = "hopper_grouped"
    operations = GROUPED, MOE
    algorithm = GroupedAlgorithm
    pipelines = tuple(GroupedPipeline)
    chains_launches = True

    def runs_on(self, arch: Architecture) -> bool:
        return arch.name == "sm90"

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        return {
            "dtype": (DataType.BF16, DataType.FP16),
            "layout": (Layout.RCR, Layout.RRR),
            "pipeline": self.pipelines,
            "b_dtype": _weight_types,
            "tile": _tiles,
            "wave": _waves,
            "warp": lambda fields: [Shape(fields["tile"].m, WGMMA_M, 16)],
            "cluster": (UNIT, Shape(2, 1, 1)),
            "stages": (0, 2, 3, 4, 5, 6, 8, 12),
            "dependent_launch": (DependentLaunch.EARLY, DependentLaunch.LATE, DependentLaunch.OFF),
        }

    def violation(self, key: GroupedKey) -> str | None:
        return Geometry(key).violation()

    def why_not(self, key: GroupedKey, problem: EitherProblem) -> str | None:
        if isinstance(problem, MoeProblem):
            sizes = {"hidden": problem.hidden, "intermediate": problem.intermediate}
            if problem.layout.b_row_major and not problem.interleaved:
                return "in layout rrr, the gate and up projections must be interleaved"
        else:
            sizes = {"n": problem.n, "k": problem.k}
        for name, size in sizes.items():
            if size % _VECTOR:
                return f"{name} is {size}, and must be a multiple of {_VECTOR}"
        router, tile, widest = problem.router, key.algorithm.tile, 2 * max(sizes.values())
        token_tiles = router.experts + ceil_div(router.tokens * router.top_k, tile.m)
        if max(widest, token_tiles * ceil_div(widest, tile.n)) > LARGEST_COORDINATE:
            return "it is too large for 32-bit coordinates"
        return None

    def microseconds(
        self, key: GroupedKey, problem: EitherProblem, unit_flops_per_us: float, bytes_per_us: float
    ) -> float:
        return microseconds(Geometry(key), problem, unit_flops_per_us, bytes_per_us)

    def self_test(self, op: str) -> SelfTest:
        return SelfTest(f"hopper {op}", 3)

    def self_test_problems(self, key: GroupedKey) -> Sequence[RoutedProblem]:
        return samples.self_test_problems(key)

    def traits(self, key: GroupedKey) -> Mapping[str, str]:
        geometry = Geometry(key)
        sharing = "taking tiles in turn" if geometry.pingpong else "sharing each tile"
        widths = ", ".join(map(str, geometry.widths))
        source = "dequantised in registers" if geometry.quantised else "from shared memory"
        return {
            "Pipeline": f"TMA, and cp.async for unsorted tokens, {geometry.stages} stages",
            "Waves": f"{counted(geometry.consumers, 'warpgroup')} {sharing}",
            "Instruction": f"wgmma on 64 rows of weights, {source}",
            "Tokens in a wgmma": f"the fewest of {widths} that hold a tile's",
            "Grid": f"persistent, {counted(geometry.resident, 'block')} on each multiprocessor",
            "Cluster": f"{counted(geometry.cluster, 'block')} on each load of weights",
            "Dependent launch": key.algorithm.dependent_launch,
        }

    def source(self, key: GroupedKey, problem: EitherProblem | None) -> Source:
        geometry, op = Geometry(key), key.signature.op
        given = problem or operation_named(op).example(key.variant)
        is_expert_layer = isinstance(given, MoeProblem)
        instance = spell_instance(self.name, key, self.knobs(architecture(key.arch), op))
        parts = [  # Only the preprocessor can leave a whole kernel out.
            f"#define CKTUNE_EXPERT_LAYER {is_expert_layer:d}",
            f"#define CKTUNE_QUANTISED_WEIGHTS {geometry.quantised:d}",
            _choices_struct(geometry, given),
            gate_function(given.gate) if isinstance(given, MoeProblem) else "",
            f'CKTUNE_DATA char cktune_instance[] = "{instance}";',
        ]
        constants = {"Summed": key.signature.dtype}
        passes = ("sort", "sum") if is_expert_layer else ("offsets",)
        includes = "\n".join(f'#include "experts/{name}.h"' for name in passes)
        return Source.assemble(
            "hopper/grouped.hip", key.arch, constants, "\n".join(parts), includes
        )

    def plan(self, key: GroupedKey, problem: EitherProblem, alignments: Alignments) -> LaunchPlan:
        if isinstance(problem, MoeProblem):
            return expert_layer_plan(Geometry(key), problem)
        return grouped_plan(Geometry(key), problem)


def _choices_struct(geometry: Geometry, problem: EitherProblem) -> str:
    dtype, weights = problem.dtype, problem.weight_format
    choices: dict[str, int | DataType] = {
        "RowElement": dtype,
        "ColumnElement": dtype,
        "Result": dtype,
        "kSwapped": True,
        "kRowsKMajor": geometry.rows_k_major,
        "kTileM": geometry.rows,
        "kWgmmaN": geometry.tokens,
        "kTileK": geometry.depth,
        "kConsumers": geometry.consumers,
        "kPingPong": geometry.pingpong,
        "kClusterN": geometry.cluster,
        "kStages": geometry.stages,
        "kThreads": geometry.threads,
        "kKeepsLastStage": geometry.keeps_last_stage,
        "kStoreBuffers": geometry.store_buffers,
        "kEpilogueBytes": geometry.epilogue_bytes,
        "kSharedBytes": geometry.shared_bytes,
        "kDependentLaunch": geometry.dependent,
        "kReleaseEarly": geometry.key.algorithm.dependent_launch is DependentLaunch.EARLY,
        "kWidthStep": geometry.width_step,
        "kTokenBox": geometry.token_box,
        "kNarrowestOverlapping": geometry.overlapping_widths[0],
        "kResident": geometry.resident,
        "kBiased": isinstance(problem, MoeProblem) and problem.bias,
        **(weight_choices(weights) if weights else {}),
    }
    instructions = [
        Wgmma(dtype, dtype, width, geometry.rows_k_major, rows_in_registers=geometry.quantised)
        for width in geometry.widths
    ]
    return struct_of(choices, instructions)


def _weight_types(fields: Fields) -> Sequence[DataType]:
    """An fp8 block's scale is rounded to the activations' type, and would underflow in fp16."""
    eight_bit = [DataType.FP8] if fields["dtype"] is DataType.BF16 else []
    return [fields["dtype"], *eight_bit, DataType.INT4, DataType.MXFP4]


def _tiles(fields: Fields) -> list[Shape]:
    depths = DEPTHS if fields["b_dtype"] is fields["dtype"] else (BLOCK_DEPTH,)
    return [Shape(*sides) for sides in product(_TOKENS, (128, 64, 256), depths)]


def _waves(fields: Fields) -> list[Shape]:
    shared = fields["pipeline"] is GroupedPipeline.COOPERATIVE and fields["tile"].n > WGMMA_M
    return [Shape(1, 2, 1), UNIT] if shared else [UNIT]
