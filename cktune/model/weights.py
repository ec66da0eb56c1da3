"""Quantised weights that multiply 16-bit activations: their formats, operands and test data.

A weight matrix is [N, K] with K contiguous, as in a checkpoint. native/verify/weights.h is the
reference dequantisation of each format.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from cktune.model.matrix import Matrix
from cktune.model.operands import Fill, OperandSpec, RandomBytes, RandomValues, Role
from cktune.model.plan import Pointer, ceil_div
from cktune.model.types import DataType

SCALE_BLOCK = 128
"""The side of a block of fp8 elements that share a scale."""
WHOLE_ROW = -1
"""The `group_size` that stands for K, as in GPTQ's and AWQ's configurations."""
SMALLEST_GROUP = 32
"""Every group of 4-bit weights is a multiple of this, so that it fills 16-byte vectors."""
ACTIVATION_TYPES = DataType.FP16, DataType.BF16

_USUAL_GROUPS = {DataType.INT4: 128, DataType.MXFP4: 32}
_ANY_NIBBLES = RandomBytes(0, 255)
_ZERO_POINTS = RandomBytes(0, 15)
_MX_EXPONENTS = RandomBytes(123, 127)  # Scales of 1/16 to 1, with which sums stay exact in fp32.


def group_size_of(dtype: DataType, stated: int | None, k: int) -> int:
    """The group that a problem has, which is 0 for a type that has no groups."""
    if stated == WHOLE_ROW:
        return k
    return stated or _USUAL_GROUPS.get(dtype, 0)


@dataclass(frozen=True)
class WeightFormat:
    """How each weight follows from what is stored.

    | `dtype` | Weights | Scales | A weight is |
    | int4 | uint8 [N, K/2] | the activations' type [N, K/group] | (nibble - zero) * scale |
    | mxfp4 | uint8 [N, K/2] | uint8 [N, K/32] | e2m1(nibble) * 2^(scale - 127) |
    | fp8 | fp8 [N, K] | fp32 [ceil(N/128), ceil(K/128)] | value * scale |

    The low nibble comes first. A 4-bit weight is rounded once, to the activations' type.
    """

    dtype: DataType
    group_size: int
    """How many weights of a row share a scale."""
    zero_point: bool = False
    """Whether each int4 group has a zero of its own: uint8 [N, K/group]. Otherwise zero is 8."""

    @classmethod
    def block_fp8(cls) -> Self:
        return cls(DataType.FP8, SCALE_BLOCK)

    @classmethod
    def of(cls, dtype: DataType, group_size: int, zero_point: bool) -> Self | None:
        """From a problem's fields. None where the weights are not 4-bit."""
        return cls(dtype, group_size, zero_point) if dtype.is_four_bit else None

    def why_invalid(self, activations: DataType, k: int, k_name: str = "K") -> str | None:
        if activations not in ACTIVATION_TYPES:
            return f"{self.dtype} weights need fp16 or bf16 activations, not {activations}"
        if self.zero_point and self.dtype is not DataType.INT4:
            return f"only int4 weights have zero points, and these are {self.dtype}"
        if self.dtype is DataType.FP8:
            return None
        if self.dtype is DataType.MXFP4 and self.group_size != SMALLEST_GROUP:
            return f"mxfp4 has groups of {SMALLEST_GROUP}, but group_size is {self.group_size}"
        if self.group_size < 1 or self.group_size % SMALLEST_GROUP:
            return (
                f"group_size is {self.group_size}, but must be a positive multiple of "
                f"{SMALLEST_GROUP}, or {WHOLE_ROW} for a whole row of such a length"
            )
        if k % self.group_size:
            return f"group_size {self.group_size} does not divide {k_name} = {k}"
        return None

    def weight_operand(
        self, name: str, slot: int, batch: int, n: int, k: int, ld: int | None = None
    ) -> OperandSpec:
        """`ld` counts weights from one row to the next, and defaults to K."""
        ld = k if ld is None else ld
        if self.dtype is DataType.FP8:
            matrix = Matrix(name, self.dtype, batch, n, k, True, ld)
            return OperandSpec(name, slot, matrix, Role.CONSTANT)
        matrix = Matrix(name, DataType.UINT8, batch, n, k // 2, True, ld // 2)
        return OperandSpec(name, slot, matrix, Role.CONSTANT, fill=_ANY_NIBBLES)

    def scale_operands(
        self,
        names: tuple[str, str],
        slots: Iterator[int],
        activations: DataType,
        batch: int,
        n: int,
        k: int,
    ) -> list[OperandSpec]:
        """The scales and then any zero points, with these two names. Each takes the next slot."""
        rows = ceil_div(n, SCALE_BLOCK) if self.dtype is DataType.FP8 else n
        groups = ceil_div(k, max(self.group_size, 1))

        def operand(name: str, dtype: DataType, fill: Fill) -> OperandSpec:
            matrix = Matrix(name, dtype, batch, rows, groups, True, groups)
            return OperandSpec(
                name, next(slots), matrix, Role.CONSTANT, fill=fill, vectorised=False
            )

        fill = _MX_EXPONENTS if self.dtype is DataType.MXFP4 else RandomValues()
        operands = [operand(names[0], self.scale_type(activations), fill)]
        if self.zero_point:
            operands.append(operand(names[1], DataType.UINT8, _ZERO_POINTS))
        return operands

    def scale_type(self, activations: DataType) -> DataType:
        if self.dtype is DataType.INT4:
            return activations
        return DataType.UINT8 if self.dtype is DataType.MXFP4 else DataType.FP32

    def reference_argument(
        self, operands: Mapping[str, OperandSpec], weights: str, scales: str, zeros: str
    ) -> tuple[Pointer | int, ...]:
        """The members of a `QuantisedWeights` of native/verify/weights.h, from named operands."""
        stored, scale = operands[weights].tensor, operands[scales].tensor
        return (
            operands[weights].pointer,
            operands[scales].pointer,
            operands[zeros].pointer if self.zero_point else 0,
            stored.batch_step,
            stored.ld,
            scale.batch_step,
            scale.ld,
            self.group_size,
        )

    def __str__(self) -> str:
        if self.dtype is DataType.FP8:
            return "block-scaled fp8"
        zeros = " with zero points" if self.zero_point else ""
        return f"{self.dtype} in groups of {self.group_size}{zeros}"
