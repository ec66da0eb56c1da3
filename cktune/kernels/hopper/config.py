"""A key's choices as C++. native/hopper/config.h declares and explains each of them."""

from collections.abc import Mapping, Sequence

from cktune.kernels.hopper.geometry import Geometry
from cktune.kernels.hopper.weight_blocks import weight_choices
from cktune.kernels.hopper.wgmma import Wgmma
from cktune.kernels.key import DependentLaunch
from cktune.model.types import DataType
from cktune.model.weights import WeightFormat


def choices_struct(geometry: Geometry, weights: WeightFormat | None = None) -> str:
    instruction = Wgmma(
        *_element_types(geometry),
        geometry.columns,
        geometry.rows_k_major,
        geometry.columns_k_major,
        rows_in_registers=geometry.quantised or geometry.transposes_rows,
    )
    choices = {**_choices(geometry), **(weight_choices(weights) if weights else {})}
    return struct_of(choices, [instruction])


def struct_of(choices: Mapping[str, int | DataType], instructions: Sequence[Wgmma]) -> str:
    """It is a template on its base because it goes ahead of the header that defines that."""
    members = [_member(name, value) for name, value in choices.items()]
    functions = [instruction.function() for instruction in instructions]
    heading = "template <class Defaults>", "struct KeyChoices : Defaults {"
    return "\n".join([*heading, *members, *functions, "};"])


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
        "kHalo": geometry.halo,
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
        "kScaleProducts": geometry.scale_products,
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
    if geometry.quantised:
        return a, a
    return (b, a) if geometry.swap else (a, b)
