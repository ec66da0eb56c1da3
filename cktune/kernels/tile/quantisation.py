"""The tile family's types of B and C, and how its kernels take block scales and weights."""

from cktune.kernels import common
from cktune.kernels.family import Fields
from cktune.kernels.tile.geometry import Geometry
from cktune.model.plan import Group, Pointer, Scalar, int64
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType, Layout
from cktune.model.weights import ACTIVATION_TYPES, SCALE_BLOCK
from cktune.ops.conv import CONV
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import SCALE_NAMES, Problem

_MOST_BLOCK_SCALED_LOAD = 0.85  # Of a thread's registers. With more, compilers spill.


def b_types(op: str, fields: Fields) -> list[DataType]:
    dtype = fields["dtype"]
    if op == CONV or dtype not in ACTIVATION_TYPES or fields["layout"] is not Layout.RCR:
        return common.b_types(fields)
    four_bit = [dtype, DataType.INT4, DataType.MXFP4]
    return four_bit if op == GEMM else [*four_bit, DataType.FP8]


def why_not_block_scales(geometry: Geometry, problem: Problem) -> str | None:
    # A step lies within one block. Scaling a shallower one would cost more than multiplying it.
    if geometry.tile.k not in (SCALE_BLOCK // 2, SCALE_BLOCK):
        return f"with block scales, tile k must be {SCALE_BLOCK // 2} or {SCALE_BLOCK}"
    if geometry.block_scaled_register_load() > _MOST_BLOCK_SCALED_LOAD:
        return "block scales need a second set of sums, for which it has too few registers"
    if any(4 * scale.rows * scale.columns >> 32 for scale in problem.scales):
        return "a matrix's block scales must be under 4 GiB"
    return None


def block_scale_members(problem: Problem) -> list[Pointer | Scalar]:
    """Those of A's and then B's BlockScales, in native/tile/block_scales.h."""
    members: list[Pointer | Scalar] = []
    for name, scale in zip(SCALE_NAMES, problem.scales, strict=True):
        members.append(problem.operand(name).pointer)
        members += map(int64, (scale.batch_step, *scale.strides[1:]))
    return members


def weights_argument(problem: AnyProblem, name: str, scale: str, zero: str) -> Pointer | Group:
    """A Weights of native/tile/weights.h, from named operands. Plain ones are their address."""
    operands = {operand.name: operand for operand in problem.operands}
    weights, scales, zeros = operands[name], operands.get(scale), operands.get(zero)
    if scales is None:
        return weights.pointer
    steps = weights.tensor.batch_step, scales.tensor.batch_step, scales.tensor.ld
    zero_points = zeros.pointer if zeros else int64(0)
    return Group((weights.pointer, scales.pointer, zero_points, *map(int64, steps)))
