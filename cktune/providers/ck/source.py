"""The C++ source of a CK Tile instance, from its key."""

from cktune.kernels.key import Epilogue, Scheduler
from cktune.kernels.tile.algorithm import TileKey, TilePipeline
from cktune.model.arch import SIMDS
from cktune.model.plan import ceil_div
from cktune.model.source import prelude
from cktune.model.types import DataType
from cktune.providers.ck.dialect import Dialect

CK_TYPES = {
    DataType.FP16: "ck_tile::half_t",
    DataType.BF16: "ck_tile::bf16_t",
    DataType.FP32: "float",
    DataType.FP8: "ck_tile::fp8_t",
    DataType.BF8: "ck_tile::bf8_t",
    DataType.INT8: "ck_tile::int8_t",
    DataType.INT32: "std::int32_t",
}
_PIPELINES = {
    TilePipeline.MEM: "GemmPipelineAgBgCrMem",
    TilePipeline.COMPV3: "GemmPipelineAgBgCrCompV3",
    TilePipeline.COMPV4: "GemmPipelineAgBgCrCompV4",
}
_SCHEDULERS = {
    Scheduler.AUTO: "Default",
    Scheduler.INTRAWAVE: "Intrawave",
    Scheduler.INTERWAVE: "Interwave",
}
_BYTES_IN_FLIGHT = 32 << 10  # What CK's mem pipeline aims to keep loading on each compute unit.


def instance_text(key: TileKey, dialect: Dialect, k: int) -> str:
    """Where the dialect compiles in the end of the main loop, the text depends on `k`."""
    if key.algorithm.epilogue is Epilogue.CSHUFFLE:
        epilogue = f"ck_tile::CShuffleEpilogue<{dialect.cshuffle_problem}>"
    else:
        epilogue = f"ck_tile::DefaultGemm2DEpilogue<{dialect.default_problem}>"
    spelled = _in_namespace(
        f"using PipelineProblem = {dialect.pipeline_problem};",
        f"using Epilogue = {epilogue};",
        "inline auto host_arguments(const Request& request) {",
        f"  return {dialect.host_arguments};",
        "}",
    )
    steps = _fewest_like_steps(key, k) if dialect.compiles_loop_end else 0
    parts = [prelude("ck/prelude.h"), constants_text(key, steps), prelude("ck/shape.h"), spelled]
    return "\n".join([*parts, prelude("ck/instance.hip"), ""])


def constants_text(key: TileKey, loop_steps: int) -> str:
    signature, algorithm = key.signature, key.algorithm
    types = {
        "AType": CK_TYPES[signature.dtype],
        "BType": CK_TYPES[signature.b_dtype],
        "AccType": CK_TYPES[signature.acc_dtype],
        "CType": CK_TYPES[signature.out_dtype],
        "ALayout": "RowMajor" if signature.layout.a_row_major else "ColumnMajor",
        "BLayout": "RowMajor" if signature.layout.b_row_major else "ColumnMajor",
    }
    values: dict[str, int] = {"kSplitK": signature.split_k, "kLoopSteps": loop_steps}
    shapes = {"kTile": algorithm.tile, "kWaves": algorithm.wave, "kWarp": algorithm.warp}
    for name, shape in shapes.items():
        values |= {f"{name}M": shape.m, f"{name}N": shape.n, f"{name}K": shape.k}
    values |= {
        "kPadM": algorithm.pad_m,
        "kPadN": algorithm.pad_n,
        "kPadK": algorithm.pad_k,
        "kPersistent": algorithm.persistent,
        "kDoubleBuffer": algorithm.pipeline is TilePipeline.COMPV4,
    }
    pipeline, scheduler = _PIPELINES[algorithm.pipeline], _SCHEDULERS[algorithm.scheduler]
    return _in_namespace(
        *(f"using {name} = {text};" for name, text in types.items()),
        *(f"constexpr auto {name} = {str(value).lower()};" for name, value in values.items()),
        f"constexpr auto kScheduler = ck_tile::GemmPipelineScheduler::{scheduler};",
        f"template <class Problem> using Pipeline = ck_tile::{pipeline}<Problem>;",
        f"template <class Problem> using PipelineBase = ck_tile::Base{pipeline}<Problem>;",
    )


def _fewest_like_steps(key: TileKey, k: int) -> int:
    """The shortest loop that ends as this K's does, so that many sizes share one compilation.

    Past the prefetched steps, the ending repeats with that period. The planner has CK confirm it.
    """
    steps = ceil_div(k, key.signature.split_k * key.algorithm.tile.k)
    period = _prefetched_steps(key)
    first_regular = 2 * period
    return steps if steps < first_regular else first_regular + steps % period


def _prefetched_steps(key: TileKey) -> int:
    signature, tile, wave = key.signature, key.algorithm.tile, key.algorithm.wave
    if key.algorithm.pipeline is not TilePipeline.MEM:
        return 2
    resident_blocks = max(1, SIMDS // (wave.m * wave.n * wave.k))
    step_bytes = (tile.m * signature.dtype.size + tile.n * signature.b_dtype.size) * tile.k
    return max(2, min(8, ceil_div(_BYTES_IN_FLIGHT // resident_blocks, step_bytes)))


def _in_namespace(*lines: str) -> str:
    return "\n".join(['#line 1 "generated"', "namespace cktune {", *lines, "}"])
