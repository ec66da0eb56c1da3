"""What the families share: some knobs, and how they take alpha, beta and scales."""

import math
from collections.abc import Iterable, Mapping

from cktune.kernels.family import Fields, Knob
from cktune.kernels.window import MatrixProblem
from cktune.model.key import KernelKey
from cktune.model.plan import Pointer, Scalar, Slot, float32, int32, int64
from cktune.model.problem_base import ProblemBase
from cktune.model.types import DIRECTIONS, LAYOUTS, DataType, Op, Scale
from cktune.ops.gemm.problem import Problem


def layout_knobs(op: Op) -> Mapping[str, Knob]:
    return {"layout": LAYOUTS[op], **({"direction": DIRECTIONS} if op is Op.CONV else {})}


def spell_instance(family: str, key: KernelKey, knobs: Iterable[str]) -> str:
    fields = key.fields
    parameters = "".join(f",{name}={fields[name]}" for name in knobs)
    return f"cktune::{family}<arch={key.arch}{parameters}>"


def b_types(fields: Fields) -> list[DataType]:
    dtype = fields["dtype"]
    if not dtype.is_float8:
        return [dtype]
    return list(dict.fromkeys([dtype, DataType.FP8, DataType.BF8]))


def stream_k_choices(fields: Fields) -> list[bool]:
    return [False, True] if fields["persistent"] and fields["split_k"] == 1 else [False]


def output_types(fields: Fields) -> list[DataType]:
    dtype = fields["dtype"]
    if fields["layout"].op is Op.CONV:
        return [dtype]
    others = [DataType.BF16, dtype.accumulator] if dtype.is_float8 else [dtype.accumulator]
    return list(dict.fromkeys([dtype.default_output, *others]))


def why_not_scalars(problem: ProblemBase) -> str | None:
    if not isinstance(problem, Problem) or problem.out_dtype is not DataType.INT32:
        return None
    if not all(x.is_integer() and abs(x) < 2**24 for x in (problem.alpha, problem.beta)):
        return "an integer GEMM needs whole alpha and beta, under 2^24"
    return None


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
    if not (scales := problem.scales):
        return [int64(0), int64(0)]
    slots = Slot.A_SCALE, Slot.B_SCALE
    return [Pointer(slot, scale.span_bytes) for slot, scale in zip(slots, scales, strict=True)]
