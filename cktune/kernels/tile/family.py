"""The tile family's knobs and traits, for each operation that it serves."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import product

from cktune.kernels.common import (
    layout_knobs,
    scaled_output_types,
    stream_k_choices,
)
from cktune.kernels.family import CostTraits, Fields, Knob, SelfTest
from cktune.kernels.key import UNIT, Epilogue, KernelKey, Scheduler, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.tile import products, routed
from cktune.kernels.tile.algorithm import TileAlgorithm, TileKey, TilePipeline
from cktune.kernels.tile.geometry import (
    COMFORTABLE_LOAD,
    Geometry,
    warp_tiles,
)
from cktune.kernels.tile.quantisation import (
    b_types,
)
from cktune.kernels.tile.source import gemm_source
from cktune.kernels.window import MatrixProblem
from cktune.model.arch import SIMDS, Architecture, Backend
from cktune.model.plan import (
    Alignments,
    LaunchPlan,
)
from cktune.model.problems import AnyProblem
from cktune.model.source import Source
from cktune.model.types import DataType, Layout
from cktune.model.weights import ACTIVATION_TYPES
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import CONVOLUTION_TYPES
from cktune.ops.gemm import GEMM
from cktune.ops.grouped import GROUPED
from cktune.ops.moe import MOE

_SIDES = (128, 16, 32, 64, 192, 256)
_WAVES = [Shape(m, n, 1) for m, n in product((1, 2, 4, 8), repeat=2) if m * n <= 16]
_ROUTED_OPS = GROUPED, MOE

TileProblem = MatrixProblem | routed.Routed


class Tile(MatrixFamily[TileAlgorithm, TileProblem]):
    name = "tile"
    operations = GEMM, CONV, *_ROUTED_OPS
    algorithm = TileAlgorithm
    pipelines = tuple(TilePipeline)
    optional_knobs = ("stages",)

    def runs_on(self, arch: Architecture) -> bool:
        return bool(arch.instructions)

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        if op in _ROUTED_OPS:
            return self._routed_knobs(arch, op)
        dtypes, pads = (DataType, (True, False)) if op == GEMM else (CONVOLUTION_TYPES, (True,))
        return {
            "dtype": [dtype for dtype in dtypes if warp_tiles(arch.name, dtype)],
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "b_dtype": partial(b_types, op),
            "out_dtype": partial(scaled_output_types, op),
            "tile": _tiles,
            "warp": partial(_warps, arch),
            "wave": partial(_waves, arch),
            "scheduler": (Scheduler.INTRAWAVE, Scheduler.INTERWAVE),
            "epilogue": (Epilogue.CSHUFFLE, Epilogue.DEFAULT),
            "pad_m": pads,
            "pad_n": pads,
            "pad_k": pads,
            "split_k": (1, 2, 4, 8, 16, 32, 64) if op == CONV else (1, 2, 4, 8, 16),
            "persistent": (False, True),
            "stream_k": stream_k_choices,
            **({"stages": _stages} if arch.backend is Backend.CUDA else {}),
        }

    def _routed_knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        """Every edge is padded, and each block computes one whole tile."""
        of_gemm = self.knobs(arch, GEMM)
        shapes = "tile", "warp", "wave", "scheduler"
        return {
            "dtype": ACTIVATION_TYPES,
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "b_dtype": partial(b_types, op),
            **{name: of_gemm[name] for name in shapes},
            "epilogue": (Epilogue.CSHUFFLE,) if op == MOE else of_gemm["epilogue"],
            **({"stages": _stages} if "stages" in of_gemm else {}),
        }

    def nominal_problems(self, key: TileKey) -> Sequence[AnyProblem]:
        if key.signature.op in _ROUTED_OPS:
            return [routed.example_of(key)]
        return super().nominal_problems(key)

    def self_test(self, op: str) -> SelfTest:
        return SelfTest(f"{self.name} {op}", 3) if op in _ROUTED_OPS else super().self_test(op)

    def self_test_problems(self, key: TileKey) -> Sequence[AnyProblem]:
        if key.signature.op in _ROUTED_OPS:
            return routed.self_test_problems(key)
        return super().self_test_problems(key)

    def cost_traits(self, key: TileKey) -> CostTraits:
        """From Hopper on, mma.sync is not the fastest instruction. Tight registers mean spills."""
        if (geometry := Geometry(key)).is_cdna:
            return _cdna_cost_traits(geometry)
        outdated = key.arch in ("sm90", "sm100") and key.signature.dtype is not DataType.FP32
        if key.algorithm.stages:  # Its operands take no registers on their way to shared memory.
            return CostTraits(0.59 if outdated else 0.9, unaligned_cost=1.0)
        crowded = geometry.register_load() > COMFORTABLE_LOAD
        traits = CostTraits(
            (0.55 if outdated else 0.85) * (0.85 if crowded else 1), unaligned_cost=1.0
        )
        # On an H100, each step of an expert layer with few tokens takes a whole memory latency.
        return (
            traits._replace(stages=1) if (key.arch, key.signature.op) == ("sm90", MOE) else traits
        )

    def lds_read_conflicts(self, key: TileKey) -> int | None:
        return Geometry(key).read_conflicts()

    def violation(self, key: TileKey) -> str | None:
        return Geometry(key).violation()

    def why_not(self, key: TileKey, problem: TileProblem) -> str | None:
        if isinstance(problem, routed.Routed):
            return routed.why_not(key, problem)
        return products.why_not(key, problem)

    def traits(self, key: TileKey) -> Mapping[str, str]:
        geometry, algorithm = Geometry(key), key.algorithm
        copies = ", K-major operands by cp.async" if geometry.direct_copies else ""
        if geometry.direct_loads:
            copies = ", aligned operands by direct loads"
        pipelines = {
            TilePipeline.MEM: (
                f"one shared buffer, {geometry.ring_steps} steps loading into registers"
            ),
            TilePipeline.COMPV3: "one shared buffer, two steps ahead",
            TilePipeline.COMPV4: f"two shared buffers, filled and read in turn{copies}",
        }
        if algorithm.stages:
            pipelines[TilePipeline.COMPV4] = (
                f"a ring of {algorithm.stages} shared buffers, filled by cp.async"
            )
        if geometry.dequantises:
            pipelines[algorithm.pipeline] += "; weights are dequantised on their way there"
        instruction = "plain FMA"
        if step := geometry.instruction:
            instruction = (
                f"{algorithm.warp.k // step.k} x {geometry.arch.instruction_family} {step}"
            )
        shuffles = algorithm.epilogue is Epilogue.CSHUFFLE
        store = "16-byte stores by way of shared memory" if shuffles else "stores from registers"
        grid = "persistent" if algorithm.persistent else "a block for each tile"
        return {
            "Pipeline": f"{algorithm.pipeline}: {pipelines[algorithm.pipeline]}",
            "Waves": f"{algorithm.wave.m}x{algorithm.wave.n}, of {geometry.arch.wave_size} lanes",
            "Instruction": f"{algorithm.warp}: {instruction}",
            "Scheduler": algorithm.scheduler + (": a ping-pong" if geometry.ping_pong else ""),
            "Epilogue": f"{algorithm.epilogue}: {store}",
            "Padding": ", ".join(axis.upper() for axis in "mnk" if key.fields[f"pad_{axis}"])
            or "none",
            "Grid": f"{grid}, Stream-K" if algorithm.stream_k else grid,
        }

    def source(self, key: TileKey, problem: TileProblem | None) -> Source:
        if problem is None and key.signature.op in _ROUTED_OPS:
            problem = routed.example_of(key)
        if isinstance(problem, routed.Routed):
            return routed.source(key, problem)
        return gemm_source(key, problem)

    def plan(self, key: TileKey, problem: TileProblem, alignments: Alignments) -> LaunchPlan:
        if isinstance(problem, routed.Routed):
            return routed.plan(key, problem)
        return products.plan(key, problem, alignments)


def _cdna_cost_traits(geometry: Geometry) -> CostTraits:
    """These follow from the loops' structure, and are not measured."""
    key, instruction = geometry.key, geometry.instruction
    peak_fraction = 0.75 if key.algorithm.pipeline is TilePipeline.MEM else 0.85
    if geometry.register_load() > COMFORTABLE_LOAD and not geometry.ping_pong:
        peak_fraction *= 0.85
    if geometry.read_conflicts() != 1:
        peak_fraction *= 0.85
    # gfx950 keeps gfx942's instructions, at half the depth and half the rate of its own.
    offered = warp_tiles(key.arch, key.signature.dtype).values()
    if instruction and any(
        one and one.m == instruction.m and one.k > instruction.k for one in offered
    ):
        peak_fraction /= 2
    # A GEMM's misaligned loads stay in the pipeline, and only touch more cache lines.
    return CostTraits(peak_fraction, unaligned_cost=1.0 if key.signature.op == CONV else 0.25)


def _tiles(fields: Fields) -> list[Shape]:
    depths = [line_bytes // fields["dtype"].size for line_bytes in (64, 128, 256)]
    return [Shape(*sides) for sides in product(_SIDES, _SIDES, depths)]


def _stages(fields: Fields) -> list[int]:
    return [0, 3, 4] if fields["pipeline"] is TilePipeline.COMPV4 else [0]


def _warps(arch: Architecture, fields: Fields) -> list[Shape]:
    """First the largest that divides the tile and leaves work for four waves."""
    tile = fields["tile"]

    def unfitness(warp: Shape) -> tuple[bool, bool]:
        remainder = tile.m % warp.m + tile.n % warp.n + tile.k % warp.k
        return remainder > 0, tile.m * tile.n < 4 * warp.m * warp.n

    # A type that the chip lacks still needs some value, to be refused for the right reason.
    return sorted(warp_tiles(arch.name, fields["dtype"]) or [UNIT], key=unfitness)


def _waves(arch: Architecture, fields: Fields) -> list[Shape]:
    return _ranked_waves(
        arch.name, *(fields[name] for name in ("dtype", "pipeline", "tile", "warp"))
    )


@cache
def _ranked_waves(
    arch: str, dtype: DataType, pipeline: TilePipeline, tile: Shape, warp: Shape
) -> list[Shape]:
    """First a wave for each SIMD, or more where a thread would be short of registers.

    It is judged in the layout that needs the most.
    """

    def unfitness(wave: Shape) -> tuple[bool, float, int, float]:
        rows, columns = tile.m / wave.m, tile.n / wave.n
        if rows % warp.m or columns % warp.n or warp not in warp_tiles(arch, dtype):
            return True, 0, abs(wave.m * wave.n - SIMDS), 0
        fields = {
            "dtype": dtype,
            "layout": Layout.CRR,
            "pipeline": pipeline,
            "tile": tile,
            "wave": wave,
            "warp": warp,
        }
        load = Geometry(KernelKey.from_fields(fields, arch)).register_load()
        return False, max(load, COMFORTABLE_LOAD), abs(wave.m * wave.n - SIMDS), rows + columns

    return sorted(_WAVES, key=unfitness)
