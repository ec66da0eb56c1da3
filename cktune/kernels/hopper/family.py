"""The Hopper family's knobs and source."""

from collections.abc import Mapping
from functools import cache
from itertools import product

from cktune.kernels.common import (
    b_types,
    layout_knobs,
    output_types,
    stream_k_choices,
    why_not_scalars,
)
from cktune.kernels.family import CostTraits, Fields, Knob
from cktune.kernels.hopper.convolution import why_not_convolution
from cktune.kernels.hopper.geometry import BAND, LINE_BYTES, Geometry, oriented
from cktune.kernels.hopper.plan import MOST_RESIDENT, plan_of, product_of, tiles_of
from cktune.kernels.hopper.sides import LARGEST_COORDINATE
from cktune.kernels.specialising import assemble
from cktune.kernels.window import MatrixProblem
from cktune.model.arch import Architecture, architecture
from cktune.model.convolution import ConvProblem
from cktune.model.key import UNIT, DependentLaunch, Epilogue, KernelKey, Pipeline, Scheduler, Shape
from cktune.model.plan import Alignments, LaunchPlan, ceil_div
from cktune.model.source import Source
from cktune.model.types import DataType, Op

_PTX_TYPES = {
    DataType.FP16: "f16",
    DataType.BF16: "bf16",
    DataType.FP8: "e4m3",
    DataType.BF8: "e5m2",
    DataType.INT8: "s8",
    DataType.TF32: "tf32",
}


class Hopper:
    name = "hopper"

    def serves(self, arch: Architecture, op: Op) -> bool:
        return op is not Op.ELEMENTWISE and arch.name == "sm90"

    def knobs(self, arch: Architecture, op: Op) -> Mapping[str, Knob]:
        return {
            "dtype": tuple(_PTX_TYPES) if op is Op.GEMM else (DataType.FP16, DataType.BF16),
            **layout_knobs(op),
            "pipeline": (Pipeline.TMA, Pipeline.PINGPONG),
            "b_dtype": b_types,
            "out_dtype": output_types,
            "tile": lambda fields: _tiles(LINE_BYTES // fields["dtype"].size),
            "swap": lambda fields: (True, False) if fields["tile"].m % BAND else (False, True),
            "wave": _waves,
            "warp": _warps,
            "scheduler": _schedulers,
            "split_k": (1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 44, 64, 128),
            "epilogue": _epilogues,
            "persistent": lambda fields: (True, False) if fields["split_k"] == 1 else (False,),
            "stream_k": stream_k_choices,
            "cluster": (UNIT, Shape(2, 1, 1), Shape(1, 2, 1), Shape(2, 2, 1)),
            "placed": _placements,
            "stages": (0, 2, 3, 4, 5, 6, 8),
            "dependent_launch": _overlaps,
            "prefetch": _prefetches,
        }

    def cost_traits(self, key: KernelKey) -> CostTraits:
        geometry = Geometry(key)
        fitting = architecture(key.arch).shared_bytes // geometry.shared_bytes
        alone = key.algorithm.persistent or geometry.consumers > 1
        resident = 1 if alone else min(fitting, 2)
        return CostTraits(1.0, geometry.cluster_blocks, resident, geometry.stages, packs=1)

    def violation(self, key: KernelKey) -> str | None:
        return Geometry(key).violation()

    def why_not(self, key: KernelKey, problem: MatrixProblem) -> str | None:
        algorithm, slices = key.algorithm, key.signature.split_k
        if isinstance(problem, ConvProblem) and (reason := why_not_convolution(key, problem)):
            return reason
        m, n, k, _ = product = product_of(problem)
        if (steps := ceil_div(k, algorithm.tile.k)) < slices:
            return f"K = {k} is too short for {slices} slices of {algorithm.tile.k}"
        counts = m, n, k, 2 * MOST_RESIDENT * steps * algorithm.stream_k
        if max(*counts, tiles_of(key, product) * slices) > LARGEST_COORDINATE:
            return "it is too large for TMA's 32-bit coordinates"
        return why_not_scalars(problem)

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        geometry, algorithm = Geometry(key), key.algorithm
        sharing = "take tiles in turn" if geometry.pingpong else "share each tile"
        store = (
            "TMA stores from shared memory" if geometry.staged_store else "stores from registers"
        )
        return {
            "Pipeline": f"{algorithm.pipeline}: TMA fills {geometry.stages} stages",
            "Waves": f"one producer, and {geometry.consumers} warpgroup(s) that {sharing}",
            "Instruction": f"wgmma 64x{geometry.columns}x{geometry.instruction_depth}"
            + ", operands swapped" * geometry.swap
            + ", summed in fp32 every 128 of K" * key.signature.dtype.is_float8,
            "Epilogue": f"{algorithm.epilogue}: {store}",
            "Multicast": f"{algorithm.cluster.m}x{algorithm.cluster.n} blocks",
            "Grid": ("persistent" if algorithm.persistent else "a block for each tile")
            + ", Stream-K" * algorithm.stream_k
            + ", neighbouring tiles placed in one GPC" * algorithm.placed,
            "Dependent launch": algorithm.dependent_launch,
            "Steps prefetched": str(algorithm.prefetch),
        }

    def source(self, key: KernelKey, problem: MatrixProblem | None) -> Source:
        geometry, overlap = Geometry(key), key.algorithm.dependent_launch
        signature, (row_type, column_type) = key.signature, _element_types(geometry)
        constants: dict[str, int | DataType] = {
            "RowElement": row_type,
            "ColumnElement": column_type,
            "Sum": signature.acc_dtype,
            "Result": signature.out_dtype,
            "kConvolution": signature.op is Op.CONV,
            "kFloat8": signature.dtype.is_float8,
            "kARowMajor": signature.product_layout.a_row_major,
            "kBRowMajor": signature.product_layout.b_row_major,
            "kSwapped": geometry.swap,
            "kRows": geometry.rows,
            "kColumns": geometry.columns,
            "kAbreast": geometry.abreast,
            "kDepth": geometry.depth,
            "kRowsKMajor": geometry.rows_k_major,
            "kColumnsKMajor": geometry.columns_k_major,
            "kPingPong": geometry.pingpong,
            "kConsumers": geometry.consumers,
            "kBands": geometry.bands,
            "kThreads": geometry.threads,
            "kClusterRows": geometry.cluster_rows,
            "kClusterColumns": geometry.cluster_columns,
            "kSplitK": geometry.split_k,
            "kSplitInMemory": geometry.split_in_memory,
            "kStreamK": key.algorithm.stream_k,
            "kPlaced": key.algorithm.placed,
            "kInterwave": geometry.interwave,
            "kSpareBands": geometry.spare_bands,
            "kStripUnits": geometry.strip_units,
            "kStages": geometry.stages,
            "kAllStages": geometry.stages == geometry.most_stages,
            "kPersistent": key.algorithm.persistent,
            "kStagedStore": geometry.staged_store,
            "kStoreColumns": geometry.store_columns,
            "kStoreBuffers": geometry.store_buffers,
            "kEpilogueBytes": geometry.epilogue_bytes,
            "kSharedBytes": geometry.shared_bytes,
            "kDependentLaunch": geometry.dependent,
            "kReleaseEarly": overlap is DependentLaunch.EARLY,
            "kPrefetchSteps": key.algorithm.prefetch,
        }
        passes = (  # Only the preprocessor can leave a whole kernel out.
            f"#define CKTUNE_SPLIT_IN_MEMORY {geometry.split_in_memory:d}\n"
            f"#define CKTUNE_TRANSPOSES {geometry.transposes:d}"
        )
        return assemble("hopper/gemm.hip", key, problem, constants, passes + _wgmma(geometry))

    def plan(self, key: KernelKey, problem: MatrixProblem, alignments: Alignments) -> LaunchPlan:
        return plan_of(Geometry(key), problem, alignments)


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
    if rows == BAND and columns >= 128:
        # fp8 needs a second warpgroup, to multiply while the first adds.
        waves.insert(0 if fields["dtype"].is_float8 and columns % 16 == 0 else 1, Shape(1, 2, 1))
    if fields["pipeline"] is Pipeline.PINGPONG:
        waves = [UNIT]
    return [oriented(wave, fields["swap"]) for wave in waves]


def _warps(fields: Fields) -> list[Shape]:
    columns = max(1, _tile(fields).n // oriented(fields["wave"], fields["swap"]).n)
    return [oriented(Shape(BAND, columns, 32 // fields["dtype"].size), fields["swap"])]


def _schedulers(fields: Fields) -> list[Scheduler]:
    return [Scheduler.AUTO, *[Scheduler.INTERWAVE] * fields["dtype"].is_float8]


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


def _prefetches(fields: Fields) -> tuple[int, ...]:
    able = fields["layout"].op is Op.GEMM and not fields["placed"]
    return (0, 1, 2, 3, 4, 6, 8, 16) if able else (0,)


def _element_types(geometry: Geometry) -> tuple[DataType, DataType]:
    """The rows' and the columns'."""
    a, b = geometry.key.signature.dtype, geometry.key.signature.b_dtype
    return (b, a) if geometry.swap else (a, b)


def _wgmma(geometry: Geometry) -> str:
    """The one thing that C++ cannot spell: an asm statement with a variable count of operands."""
    count, dtype = geometry.columns // 2, geometry.key.signature.dtype
    total, kind, options = ("s32", "r", "") if dtype is DataType.INT8 else ("f32", "f", ", 1, 1")
    transposed = f"{int(not geometry.rows_k_major)}, {int(not geometry.columns_k_major)}"
    if dtype.size == 2:
        options += f", {transposed}"
    row_type, column_type = (_PTX_TYPES[element] for element in _element_types(geometry))
    types = f"{total}.{row_type}.{column_type}"
    registers = ", ".join(f"%{i}" for i in range(count))
    bindings = ", ".join(f'"+{kind}"(sums[{i}])' for i in range(count))
    return f"""
CKTUNE_INLINE void wgmma(Sum (&sums)[{count}], u64 rows, u64 columns, bool accumulate) {{
#if defined(CKTUNE_EMULATOR)
  emulator::wgmma<emulator::ptx::{row_type}, emulator::ptx::{column_type}, {transposed}>(
      sums, rows, columns, accumulate);
#else
  asm volatile(
      "{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0;\\n"
      "wgmma.mma_async.sync.aligned.m64n{geometry.columns}k{geometry.instruction_depth}.{types} "
      "{{{registers}}}, %{count}, %{count + 1}, p{options};}}"
      : {bindings}
      : "l"(rows), "l"(columns), "r"(int(accumulate)));
#endif
}}"""
