"""The multistage family's knobs, source and launch plan."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

from cktune.kernels.common import alpha_and_beta, layout_knobs, output_types
from cktune.kernels.family import CostTraits, Fields, Knob
from cktune.kernels.key import DependentLaunch, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.multistage.algorithm import MultistageAlgorithm, MultistageKey
from cktune.kernels.multistage.convolution import why_not_convolution
from cktune.kernels.multistage.geometry import Geometry, instruction_tiles
from cktune.kernels.multistage.operands import Matrices, matrices_of
from cktune.kernels.specialising import assemble, fusion_members
from cktune.kernels.split_k import ADD_THREADS, MOST_SLICES, Split, why_no_grid
from cktune.kernels.window import MatrixProblem
from cktune.model.arch import SIMDS, Architecture, Backend
from cktune.model.plan import (
    Alignments,
    Group,
    Launch,
    LaunchPlan,
    int64,
    uint32,
)
from cktune.model.problem_base import LARGEST_SIZE
from cktune.model.source import Source
from cktune.model.types import DataType
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm import GEMM

_WAVES = [Shape(*w) for w in product((1, 2, 4, 8), repeat=3) if w[0] * w[1] * w[2] <= 16]


class Multistage(MatrixFamily[MultistageAlgorithm, MatrixProblem]):
    name = "multistage"
    operations = GEMM, CONV
    algorithm = MultistageAlgorithm
    pipelines = ("multistage",)

    def runs_on(self, arch: Architecture) -> bool:
        return bool(arch.instructions)

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        dtypes = [DataType.FP16, DataType.BF16, DataType.FP32]
        if arch.backend is Backend.CUDA and op == GEMM:
            dtypes.append(DataType.TF32)
        overlaps = [DependentLaunch.LATE] if arch.dependent_launch else []
        return {
            "dtype": dtypes,
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "out_dtype": partial(output_types, op),
            "tile": lambda fields: _tiles(fields["dtype"]),
            "warp": lambda fields: instruction_tiles(arch, fields["dtype"]),
            "wave": partial(_waves, arch),
            "split_k": (1, 2, 4, 8, 32, 128, MOST_SLICES),
            "stages": (0, 2, 4, 6),
            "dependent_launch": (*overlaps, DependentLaunch.OFF),
            "prefetch": _prefetches,
        }

    def cost_traits(self, key: MultistageKey) -> CostTraits:
        """From Hopper on, mma.sync is not the fastest instruction. AMD has one step in flight."""
        geometry = Geometry(key)
        if geometry.uses_fp64:
            peak_fraction = 0.7  # Above this, the estimate takes an fp32 kernel to use FMA.
        elif key.arch in ("sm90", "sm100") and not geometry.uses_fma:
            peak_fraction = 0.5
        else:
            peak_fraction = 0.8
        return CostTraits(
            peak_fraction=peak_fraction,
            resident=geometry.resident_blocks(geometry.shared_bytes),
            stages=geometry.stages if geometry.arch.backend is Backend.CUDA else 2,
            multistage=1,
            most_resident=geometry.resident_blocks(geometry.shared_bytes_for(1)),
            split_blocks=geometry.split_blocks_per_unit,
        )

    def violation(self, key: MultistageKey) -> str | None:
        return Geometry(key).violation()

    def why_not(self, key: MultistageKey, problem: MatrixProblem) -> str | None:
        if isinstance(problem, ConvProblem) and (reason := why_not_convolution(problem)):
            return reason
        matrices = matrices_of(problem)
        geometry = Geometry(key, matrices.layout)
        if matrices.layout != key.signature.product_layout and (reason := geometry.violation()):
            return reason
        whole = geometry.product_of(matrices)
        if whole.k > LARGEST_SIZE:
            return "it has too many pixels to count in 31 bits"
        return why_no_grid(whole, geometry.tile, geometry.threads, key.signature.split_k)

    def self_test_convolution(self, key: MultistageKey) -> ConvProblem:
        pointwise: dict[str, Any] = {"g": 1, "filter": 1, "pad": 0, "pad_right": 0}
        return replace(super().self_test_convolution(key), **pointwise)

    def traits(self, key: MultistageKey) -> Mapping[str, str]:
        geometry, algorithm, split_k = Geometry(key), key.algorithm, key.signature.split_k
        wave = algorithm.wave
        instruction = "plain FMA" if geometry.uses_fma else geometry.arch.instruction_family
        if geometry.uses_fp64:
            instruction += " in fp64"
        return {
            "Pipeline": f"multistage: a ring of {geometry.stages} stages, at any alignment",
            "Waves": f"{wave.m}x{wave.n} over the tile, and {wave.k} along K",
            "Instruction": f"{algorithm.warp}: {instruction}",
            "Split of K": f"until the GPU is full, at most {split_k}" if split_k > 1 else "none",
            "Dependent launch": algorithm.dependent_launch,
            "Steps prefetched": str(algorithm.prefetch),
        }

    def source(self, key: MultistageKey, problem: MatrixProblem | None) -> Source:
        matrices = matrices_of(problem) if problem else None
        layout = matrices.layout if matrices else key.signature.product_layout
        geometry, signature, algorithm = Geometry(key, layout), key.signature, key.algorithm
        constants: dict[str, int | DataType] = {
            "Element": signature.dtype,
            "BElement": signature.dtype,
            "Sum": signature.acc_dtype,
            "Output": DataType.FP32 if matrices and matrices.keeps_sums else signature.out_dtype,
            "kARowMajor": layout.a_row_major,
            "kBRowMajor": layout.b_row_major,
            "kKeyARowMajor": signature.product_layout.a_row_major,
            "kKeyBRowMajor": signature.product_layout.b_row_major,
            "kRows": algorithm.tile.m,
            "kColumns": algorithm.tile.n,
            "kDepth": algorithm.tile.k,
            "kWavesM": algorithm.wave.m,
            "kWavesN": algorithm.wave.n,
            "kWavesK": algorithm.wave.k,
            "kWaveSize": geometry.arch.wave_size,
            "kThreads": geometry.threads,
            "kResidentBlocks": geometry.resident_blocks(geometry.shared_bytes_for(1)),
            "kWarpRows": algorithm.warp.m,
            "kWarpColumns": algorithm.warp.n,
            "kWarpDepth": algorithm.warp.k,
            # tile/instruction.h reads these three.
            "kWarpSide": algorithm.warp.m,
            "kInstructionDepth": algorithm.warp.k,
            "kPlainFma": False,
            "kTransposingCopies": geometry.transposing_copies,
            "kUnrolledTurns": geometry.unrolled_turns,
            "kStages": geometry.stages,
            "kStatedStages": algorithm.stages,
            "kSharedBytes": geometry.shared_bytes,
            "kSplitK": signature.split_k,
            "kAddThreads": ADD_THREADS,
            "kDependentLaunch": geometry.dependent,
            "kPrefetchSteps": algorithm.prefetch,
        }
        switches = (
            f"#define CKTUNE_FMA {geometry.uses_fma:d}\n"
            f"#define CKTUNE_FP64 {geometry.uses_fp64:d}\n"
            f"#define CKTUNE_SPLITS {signature.split_k > 1:d}\n"
            f"#define CKTUNE_SUMS_BATCH {bool(matrices and matrices.summed > 1):d}"
        )
        swapped = bool(matrices and matrices.swapped)
        relayout = matrices.relayout if matrices else None
        path = "multistage/gemm.hip"
        return assemble(
            path, key, problem, constants, switches, channels_first=swapped, relayout=relayout
        )

    def plan(
        self, key: MultistageKey, problem: MatrixProblem, alignments: Alignments
    ) -> LaunchPlan:
        matrices = matrices_of(problem)
        product = self._product_plan(key, problem, matrices)
        if not matrices.relayout:
            return product
        dependent = key.algorithm.dependent_launch is not DependentLaunch.OFF
        return matrices.relayout.plan(lambda *_: product, alignments, dependent=dependent)

    def _product_plan(
        self, key: MultistageKey, problem: MatrixProblem, matrices: Matrices
    ) -> LaunchPlan:
        geometry = Geometry(key, matrices.layout)
        whole = geometry.product_of(matrices)
        wanted = geometry.arch.typical.compute_units * geometry.split_blocks_per_unit
        split = Split.of(whole, geometry.tile, key.signature.split_k, wanted)

        a, b, c = (
            (matrices.pointer(problem, slot), int64(ld), int64(step))
            for slot, (ld, step) in zip(matrices.slots, matrices.strides, strict=True)
        )
        inputs = (Group((*each, int64(each[0].size))) for each in (a, b))
        fusion = fusion_members(problem, channels_first=matrices.swapped)
        destination = Group((*c, *alpha_and_beta(problem), *fusion))
        numbers = [whole.m, whole.n, whole.k, split.slices, split.steps_each * geometry.tile.k]
        if matrices.summed > 1:
            numbers.append(matrices.product.k)
        sizes = Group(tuple(map(uint32, numbers)))
        is_dynamic = geometry.arch.backend is Backend.CUDA  # AMD's shared memory is static.
        launch = Launch(
            "gemm",
            split.blocks,
            geometry.threads,
            (*inputs, destination, split.partials, sizes),
            shared_bytes=geometry.shared_bytes_for(split.steps_each) if is_dynamic else 0,
            dependent=geometry.dependent,
        )
        second_pass = split.second_pass(destination, is_dynamic, geometry.dependent)
        return LaunchPlan((launch, *second_pass), split.workspace_bytes)


@cache
def _tiles(dtype: DataType) -> list[Shape]:
    sides = (64, 16, 32, 128, 256)
    smallest_m, smallest_n = ((4, 8), (8,)) if dtype is DataType.FP32 else ((), ())
    depths = [line_bytes // dtype.size for line_bytes in (128, 32, 64, 256, 512, 1024)]
    tiles = product((*sides, *smallest_m), (*sides, *smallest_n), depths)
    return [Shape(*tile) for tile in tiles]


def _waves(arch: Architecture, fields: Fields) -> list[Shape]:
    return _ranked_waves(arch.wave_size, fields["tile"], fields["warp"])


@cache
def _ranked_waves(wave_size: int, tile: Shape, warp: Shape) -> list[Shape]:
    """First a wave for each SIMD, or more where a thread would hold many sums. Among those, few
    along K, whose sums must be added, and then the squarest."""

    def unfitness(wave: Shape) -> tuple[bool, float, int, int, float]:
        rows, columns, depth = (side / count for side, count in zip(tile, wave, strict=True))
        too_small = rows < warp.m or columns < warp.n or depth < warp.k
        sums = max(rows * columns / wave_size, 64)
        return too_small, sums, abs(wave.m * wave.n * wave.k - SIMDS), wave.k, rows + columns

    return sorted(_WAVES, key=unfitness)


def _prefetches(fields: Fields) -> tuple[int, ...]:
    return (0,) if fields["dependent_launch"] is DependentLaunch.OFF else (0, 1, 2)
