"""A key's choices as C++. native/hopper/config.h declares and explains each of them."""

from cktune.kernels.hopper.geometry import Geometry
from cktune.kernels.key import DependentLaunch
from cktune.model.types import DataType

PTX_TYPES = {
    DataType.FP16: "f16",
    DataType.BF16: "bf16",
    DataType.FP8: "e4m3",
    DataType.BF8: "e5m2",
    DataType.INT8: "s8",
    DataType.TF32: "tf32",
}


def choices_struct(geometry: Geometry) -> str:
    """It is a template on its base because it goes ahead of the header that defines that."""
    members = [_member(name, value) for name, value in _choices(geometry).items()]
    lines = ["template <class Defaults>", "struct KeyChoices : Defaults {", *members]
    return "\n".join([*lines, _wgmma(geometry), "};"])


def _member(name: str, value: int | DataType) -> str:
    if isinstance(value, DataType):
        return f"  using {name} = {value};"
    return f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _choices(geometry: Geometry) -> dict[str, int | DataType]:
    signature, algorithm = geometry.key.signature, geometry.key.algorithm
    row_type, column_type = _element_types(geometry)
    return {
        "RowElement": row_type,
        "ColumnElement": column_type,
        "Sum": DataType.FP32 if geometry.converts_integers else signature.acc_dtype,
        "Result": signature.out_dtype,
        "kFloat8": signature.dtype.is_float8,
        "kConvertsIntegers": geometry.converts_integers,
        "kSwapped": geometry.swap,
        "kTileM": geometry.rows,
        "kWgmmaN": geometry.columns,
        "kWarpgroupsN": geometry.warpgroups_n,
        "kTileK": geometry.depth,
        "kRowsKMajor": geometry.rows_k_major,
        "kColumnsKMajor": geometry.columns_k_major,
        "kPingPong": geometry.pingpong,
        "kConsumers": geometry.consumers,
        "kThreads": geometry.threads,
        "kClusterM": geometry.cluster_rows,
        "kClusterN": geometry.cluster_columns,
        "kSplitK": geometry.split_k,
        "kSplitInMemory": geometry.split_in_memory,
        "kStreamK": algorithm.stream_k,
        "kPlaced": algorithm.placed,
        "kInterwave": geometry.interwave,
        "kPromotionBuffers": geometry.promotion_buffers,
        "kScaleBytes": geometry.scale_bytes,
        "kScaleSegment": geometry.scale_segment,
        "kStripUnits": geometry.strip_units,
        "kStages": geometry.stages,
        "kAllStages": not algorithm.stages,
        "kPersistent": algorithm.persistent,
        "kStagedStore": geometry.staged_store,
        "kStoreColumns": geometry.store_columns,
        "kStoreBuffers": geometry.store_buffers,
        "kEpilogueBytes": geometry.epilogue_bytes,
        "kSharedBytes": geometry.shared_bytes,
        "kDependentLaunch": geometry.dependent,
        "kReleaseEarly": algorithm.dependent_launch is DependentLaunch.EARLY,
        "kPrefetchSteps": algorithm.prefetch,
    }


def _element_types(geometry: Geometry) -> tuple[DataType, DataType]:
    """The rows' and the columns'."""
    a, b = geometry.key.signature.dtype, geometry.key.signature.b_dtype
    return (b, a) if geometry.swap else (a, b)


def _wgmma(geometry: Geometry) -> str:
    """The one thing that C++ cannot spell: an asm statement with a variable count of operands."""
    count, dtype = geometry.columns // 2, geometry.key.signature.dtype
    sums = f"{dtype.accumulator} (&sums)[{count}]"
    total, kind, options = ("s32", "r", "") if dtype is DataType.INT8 else ("f32", "f", ", 1, 1")
    transposed = f"{int(not geometry.rows_k_major)}, {int(not geometry.columns_k_major)}"
    if dtype.size == 2:
        options += f", {transposed}"
    row_type, column_type = (PTX_TYPES[element] for element in _element_types(geometry))
    types = f"{total}.{row_type}.{column_type}"
    registers = ", ".join(f"%{i}" for i in range(count))
    bindings = ", ".join(f'"+{kind}"(sums[{i}])' for i in range(count))
    return f"""
CKTUNE_INLINE static void wgmma({sums}, u64 rows, u64 columns, bool accumulate) {{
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
