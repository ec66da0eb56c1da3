"""Quantised weights in the blocks of native/hopper/weight_blocks.h, and their repacking."""

from collections.abc import Mapping
from typing import NamedTuple

from cktune.model.operands import OperandSpec
from cktune.model.plan import (
    Group,
    Launch,
    Pointer,
    Repack,
    Scalar,
    Slot,
    TensorMap,
    ceil_div,
    int32,
    int64,
)
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType
from cktune.model.weights import WeightFormat

BLOCK_ROWS, BLOCK_DEPTH = 64, 128

_LINE_BYTES = 128
_SCALE_WORD_BYTES = 128  # One word for each pair of a block's rows.
_MOST_SCALE_WORDS = 8


class RowOrder(NamedTuple):
    """That of native/hopper/row_order.h."""

    sixteens_step: int
    eights_step: int
    row_step: int

    @property
    def members(self) -> tuple[Scalar, ...]:
        return tuple(map(int32, self))


STORED_ORDER = RowOrder(16, 8, 1)


def reserved_bytes(dtype: DataType, rows: int) -> int:
    """What a stage keeps for so many rows, whatever the group size."""
    return rows // BLOCK_ROWS * (_code_bytes(dtype) + _MOST_SCALE_WORDS * _SCALE_WORD_BYTES)


def weight_choices(weights: WeightFormat) -> Mapping[str, int]:
    """The members of a config struct that describe the format."""
    return {
        "kWeightBits": 4 if weights.dtype.is_four_bit else 8,
        "kMicroscaled": weights.dtype is DataType.MXFP4,
        "kScaleGroups": _scale_groups(weights),
        "kZeroPoints": weights.zero_point,
    }


def _code_bytes(dtype: DataType) -> int:
    return BLOCK_ROWS * BLOCK_DEPTH // (2 if dtype.is_four_bit else 1)


def _scale_groups(weights: WeightFormat) -> int:
    """A row's scales in one block. A group that is longer or uneven has its scale repeated."""
    return next(count for count in (1, 2, 4) if weights.group_size % (BLOCK_DEPTH // count) == 0)


class WeightBlocks(NamedTuple):
    """One constant operand. Every kernel takes the same blocks, so there is only one copy."""

    format: WeightFormat
    codes: OperandSpec
    scales: OperandSpec
    zeros: OperandSpec | None
    depth: int
    order: RowOrder

    @classmethod
    def of(
        cls,
        problem: AnyProblem,
        weights: WeightFormat,
        names: tuple[str, ...],
        depth: int,
        order: RowOrder = STORED_ORDER,
    ) -> "WeightBlocks":
        """`names` are the operands of the codes, the scales and any zero points."""
        codes, scales, zeros = names
        zero_points = problem.operand(zeros) if weights.zero_point else None
        return cls(
            weights, problem.operand(codes), problem.operand(scales), zero_points, depth, order
        )

    @property
    def block_bytes(self) -> int:
        words = _scale_groups(self.format) * (2 if self.format.zero_point else 1)
        if self.format.dtype is DataType.MXFP4:
            words = 2
        return _code_bytes(self.format.dtype) + words * _SCALE_WORD_BYTES

    @property
    def _counts(self) -> tuple[int, int, int]:
        """The blocks along K and along the rows, and the matrices."""
        stored = self.codes.tensor
        return ceil_div(self.depth, BLOCK_DEPTH), ceil_div(stored.rows, BLOCK_ROWS), stored.batch

    def map(self, tile_rows: int) -> TensorMap:
        deep, down, matrices = self._counts
        size, lines = self.block_bytes, self.block_bytes // _LINE_BYTES
        return TensorMap(
            self.codes.slot,
            element_bytes=4,
            sizes=(_LINE_BYTES // 4, lines, deep, down, matrices),
            stride_bytes=(_LINE_BYTES, size, deep * size, down * deep * size),
            box=(_LINE_BYTES // 4, lines, 1, tile_rows // BLOCK_ROWS, 1),
            swizzle_bytes=0,
        )

    def repack(self, activations: DataType) -> Repack:
        deep, down, matrices = self._counts
        blocks = deep * down * matrices
        codes, scales = self.codes.tensor, self.scales.tensor
        stored = (
            self.codes.pointer,
            self.scales.pointer,
            self.zeros.pointer if self.zeros else int64(0),
            *map(int64, (codes.batch_step, codes.ld, scales.batch_step, scales.ld)),
            *map(int32, (codes.rows, self.depth, self.format.group_size)),
            *self.order.members,
        )
        size = blocks * self.block_bytes
        arguments = Group(stored), Pointer(Slot.WORKSPACE, size)
        name = f"hopper blocks of {self.format} for {activations}, in row order {tuple(self.order)}"
        launch = Launch("repack_weights", blocks, 128, arguments)
        return Repack(self.codes.slot, name, size, (launch,))
