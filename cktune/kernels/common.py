"""What the families share: some knobs, and how they take alpha, beta and scales."""

import math
from collections.abc import Iterable, Mapping

from cktune.kernels.family import Fields, Knob
from cktune.kernels.key import KernelKey
from cktune.kernels.window import MatrixProblem
from cktune.model.operation_registry import operation_named
from cktune.model.plan import Pointer, Scalar, float32, int32, int64
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType, Scale
from cktune.ops.conv import CONV
from cktune.ops.gemm.problem import OUTPUT_SCALE, SCALE_NAMES, Problem


def layout_knobs(op: str) -> Mapping[str, Knob]:
    operation = operation_named(op)
    directions = {"direction": operation.directions} if operation.directions else {}
    return {"layout": operation.layouts, **directions}


def spell_instance(family: str, key: KernelKey, knobs: Iterable[str]) -> str:
    fields = key.fields
    names = [*knobs, "op"] if "op" in key.variant.fields else knobs
    parameters = "".join(f",{name}={fields[name]}" for name in names)
    return f"cktune::{family}<arch={key.arch}{parameters}>"


def b_types(fields: Fields) -> list[DataType]:
    dtype = fields["dtype"]
    if not dtype.is_float8:
        return [dtype]
    return list(dict.fromkeys([dtype, DataType.FP8, DataType.BF8]))


def stream_k_choices(fields: Fields) -> list[bool]:
    return [False, True] if fields["persistent"] and fields["split_k"] == 1 else [False]


def output_types(op: str, fields: Fields) -> list[DataType]:
    dtype = fields["dtype"]
    if op == CONV:
        return [dtype]
    others = [DataType.BF16, dtype.accumulator] if dtype.is_float8 else [dtype.accumulator]
    return list(dict.fromkeys([dtype.default_output, *others]))


def scaled_output_types(op: str, fields: Fields) -> list[DataType]:
    """For a family that also converts int8's sums, and stores 8-bit floats."""
    types = output_types(op, fields)
    if fields["dtype"] is DataType.INT8:
        types += [DataType.FP16, DataType.BF16, DataType.FP32]
    elif fields["dtype"].is_float8:
        types += [DataType.FP8, DataType.BF8]
    return list(dict.fromkeys(types))


def why_not_scalars(problem: AnyProblem) -> str | None:
    if not isinstance(problem, Problem) or problem.out_dtype is not DataType.INT32:
        return None
    if not all(x.is_integer() and abs(x) < 2**24 for x in (problem.alpha, problem.beta)):
        return "an integer GEMM needs whole alpha and beta, under 2^24"
    return None


def has_block_scales(problem: AnyProblem | None) -> bool:
    return isinstance(problem, Problem) and problem.scale is Scale.BLOCK


def alpha_and_beta(problem: MatrixProblem) -> list[Scalar]:
    """In the accumulator's type."""
    if not isinstance(problem, Problem):
        return [float32(1.0), float32(0.0)]
    integer = problem.out_dtype is DataType.INT32
    return [int32(math.trunc(x)) if integer else float32(x) for x in (problem.alpha, problem.beta)]


def has_row_scales(problem: MatrixProblem) -> bool:
    return isinstance(problem, Problem) and problem.scale is Scale.ROW


def scale_pointers(problem: MatrixProblem) -> list[Pointer | Scalar]:
    """A's and B's, which are null if the problem has no scales."""
    if not isinstance(problem, Problem) or problem.scale is Scale.NONE:
        return [int64(0), int64(0)]
    return [problem.operand(name).pointer for name in SCALE_NAMES]


def output_scale_members(problem: MatrixProblem) -> list[Pointer]:
    """The pointer that a source has where CKTUNE_OUTPUT_SCALE is defined."""
    has_scale = isinstance(problem, Problem) and problem.has_output_scale
    return [problem.operand(OUTPUT_SCALE).pointer] if has_scale else []


def scale_steps(problem: MatrixProblem) -> list[int]:
    """Elements from one product's scales to the next's, for A and for B."""
    scales = problem.scales if isinstance(problem, Problem) else ()
    return [scale.batch_step for scale in scales] or [0, 0]
