"""The tile family's knobs, source and launch plan."""

from collections.abc import Mapping
from functools import cache, lru_cache, partial
from itertools import product

from cktune.kernels.common import (
    alpha_and_beta,
    has_block_scales,
    has_row_scales,
    layout_knobs,
    output_scale_members,
    scale_pointers,
    scale_steps,
    stream_k_choices,
    why_not_scalars,
)
from cktune.kernels.family import CostTraits, Fields, Knob
from cktune.kernels.key import UNIT, Epilogue, KernelKey, Scheduler, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.relayout import Relayout
from cktune.kernels.specialising import fusion_members
from cktune.kernels.tile.algorithm import TileAlgorithm, TileKey, TilePipeline
from cktune.kernels.tile.geometry import (
    COMFORTABLE_LOAD,
    LONGEST_VECTOR_LD,
    STREAM_K_BLOCKS_PER_UNIT,
    VECTOR_BYTES,
    Geometry,
    warp_tiles,
)
from cktune.kernels.tile.quantisation import (
    b_types,
    block_scale_members,
    output_types,
    weights_argument,
    why_not_block_scales,
)
from cktune.kernels.tile.source import gemm_source
from cktune.kernels.window import MatrixProblem, gathered_channels, strides_of, window_of
from cktune.model.arch import SIMDS, Architecture, Backend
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
    uint32,
)
from cktune.model.source import Source
from cktune.model.types import DataType, Direction, Layout
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import CONVOLUTION_TYPES, ConvProblem
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import WEIGHT_SCALE_NAMES, Problem

_MOST_THREADS = 2**32 - 1  # HIP counts a grid in threads, in 32 bits.
_AS_MANY_AS_FIT = 32
_STREAMING_BLOCKS = 304 * STREAM_K_BLOCKS_PER_UNIT  # For the compute units of an MI300X.
_ADD_THREADS = 128
_SIDES = (128, 16, 32, 64, 192, 256)
_WAVES = [Shape(m, n, 1) for m, n in product((1, 2, 4, 8), repeat=2) if m * n <= 16]
_FEWEST_PADDED_CHANNELS = 3


class Tile(MatrixFamily[TileAlgorithm, MatrixProblem]):
    name = "tile"
    operations = GEMM, CONV
    algorithm = TileAlgorithm
    pipelines = tuple(TilePipeline)
    optional_knobs = ("stages",)

    def runs_on(self, arch: Architecture) -> bool:
        return bool(arch.instructions)

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        dtypes, pads = (DataType, (True, False)) if op == GEMM else (CONVOLUTION_TYPES, (True,))
        return {
            "dtype": [dtype for dtype in dtypes if warp_tiles(arch.name, dtype)],
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "b_dtype": partial(b_types, op),
            "out_dtype": partial(output_types, op),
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

    def cost_traits(self, key: TileKey) -> CostTraits:
        """From Hopper on, mma.sync is not the fastest instruction. Tight registers mean spills."""
        if (geometry := Geometry(key)).is_cdna:
            return _cdna_cost_traits(geometry)
        outdated = key.arch in ("sm90", "sm100") and key.signature.dtype is not DataType.FP32
        crowded = geometry.register_load() > COMFORTABLE_LOAD
        return CostTraits(
            (0.55 if outdated else 0.85) * (0.85 if crowded else 1), unaligned_cost=1.0
        )

    def lds_read_conflicts(self, key: TileKey) -> int | None:
        return Geometry(key).read_conflicts()

    def violation(self, key: TileKey) -> str | None:
        return Geometry(key).violation()

    def why_not(self, key: TileKey, problem: MatrixProblem) -> str | None:
        if isinstance(problem, ConvProblem):
            relayout = relayout_of(problem)
            return relayout.why_not() or self._why_not_product(key, relayout.inner)
        if has_block_scales(problem) and (reason := why_not_block_scales(Geometry(key), problem)):
            return reason
        return self._why_not_product(key, problem)

    def _why_not_product(self, key: TileKey, problem: MatrixProblem) -> str | None:
        algorithm = key.algorithm
        pads = algorithm.pad_m, algorithm.pad_n, algorithm.pad_k
        for axis, padded, side in zip("mnk", pads, algorithm.tile, strict=True):
            if not padded and getattr(problem.product, axis) % side:
                return f"without pad_{axis}, {axis.upper()} must be a multiple of {side}"
        if not algorithm.pad_k:  # Only the padded loop can load element by element.
            vector = VECTOR_BYTES // problem.dtype.size
            for matrix in problem.matrices[:2]:
                if matrix.ld % vector or matrix.inner % vector or matrix.ld >= LONGEST_VECTOR_LD:
                    return (
                        f"without pad_k, {matrix.name}'s lines must be whole 16-byte vectors, "
                        "and fewer than 2^22 elements apart"
                    )
        if (
            algorithm.stream_k
            and 2 * _STREAMING_BLOCKS * ceil_div(problem.product.k, algorithm.tile.k) >> 32
        ):
            return "K is too deep for stream_k to count its steps"
        if _blocks(key, problem) * Geometry(key).threads > _MOST_THREADS:
            return "it has too many tiles for one grid"
        return why_not_scalars(problem)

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

    def source(self, key: TileKey, problem: MatrixProblem | None) -> Source:
        return gemm_source(key, problem)

    def plan(self, key: TileKey, problem: MatrixProblem, alignments: Alignments) -> LaunchPlan:
        if isinstance(problem, ConvProblem):
            return relayout_of(problem).plan(partial(self._product_plan, key), alignments)
        return self._product_plan(key, problem, alignments)

    def _product_plan(
        self, key: TileKey, problem: MatrixProblem, alignments: Alignments
    ) -> LaunchPlan:
        geometry, slices, tile = Geometry(key), key.signature.split_k, key.algorithm.tile
        (m, n, k, batch), blocks = problem.product, _blocks(key, problem)
        workspace_bytes = 4 * slices * batch * m * n if slices > 1 else 0
        per_unit = _AS_MANY_AS_FIT if key.algorithm.persistent else 0
        if key.algorithm.stream_k:  # Each block must get at least one step.
            blocks = min(blocks * ceil_div(k, tile.k), _STREAMING_BLOCKS)
            workspace_bytes = blocks * (4 * tile.m * tile.n + 128)
            per_unit = STREAM_K_BLOCKS_PER_UNIT
        strides, window = strides_of(problem), Group(window_of(problem))
        a, c = (Pointer(slot, problem.matrices[slot].span_bytes) for slot in (Slot.A, Slot.C))
        partials = Pointer(Slot.WORKSPACE, workspace_bytes)
        factors = _factors(problem)
        arguments: tuple[Argument, ...] = (
            a,
            _b_argument(problem),
            c,
            partials,
            *(int64(each.ld) for each in strides),
            *(int64(each.step) for each in strides),
            *map(uint32, (m, n, k, batch)),
            factors,
            window,
        )
        shared = geometry.dynamic_shared_bytes
        launches = [
            Launch("gemm", blocks, geometry.threads, arguments, shared, blocks_per_unit=per_unit)
        ]
        if slices > 1:
            sizes = *map(int64, strides[Slot.C]), uint32(m), uint32(n), uint32(batch)
            arguments = (c, partials, *sizes, factors, window)
            runs = batch * m * ceil_div(n, _ADD_THREADS)
            launches.append(
                Launch("add_slices", runs, _ADD_THREADS, arguments, blocks_per_unit=_AS_MANY_AS_FIT)
            )
        return LaunchPlan(
            tuple(launches), workspace_bytes, 1 if key.algorithm.pad_k else VECTOR_BYTES
        )


def _b_argument(problem: MatrixProblem) -> Argument:
    if isinstance(problem, Problem) and problem.weight_format:
        return weights_argument(problem, "b", *WEIGHT_SCALE_NAMES)
    return Pointer(Slot.B, problem.matrices[Slot.B].span_bytes)


def _factors(problem: MatrixProblem) -> Group:
    """A Factors of native/tile/epilogue.h."""
    scales, block_scales = scale_pointers(problem), []
    if isinstance(problem, Problem) and has_block_scales(problem):
        scales, block_scales = [int64(0), int64(0)], block_scale_members(problem)
    return Group(
        (
            *scales,
            *map(uint32, scale_steps(problem)),
            uint32(has_row_scales(problem)),
            *alpha_and_beta(problem),
            *fusion_members(problem),
            *output_scale_members(problem),
            *block_scales,
        )
    )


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
    return CostTraits(peak_fraction, unaligned_cost=0.25 if key.signature.op == GEMM else 1.0)


@lru_cache(64)
def relayout_of(problem: ConvProblem) -> Relayout:
    """Channels that do not fill whole vectors load one by one, many times more slowly. So they
    are padded, unless they are so few that the padding would cost as much."""
    if gathered_channels(problem) < _FEWEST_PADDED_CHANNELS:
        return Relayout.padded(problem)
    vector = VECTOR_BYTES // problem.dtype.size
    only_stores_k = problem.direction is Direction.FORWARD
    return Relayout.padded(problem, vector, 1 if only_stores_k else vector)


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


def _blocks(key: TileKey, problem: MatrixProblem) -> int:
    tile, (m, n, _, batch) = key.algorithm.tile, problem.product
    return ceil_div(m, tile.m) * ceil_div(n, tile.n) * batch * key.signature.split_k
