"""A formula applied to whole tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cktune.errors import InputError
from cktune.model.formula import Formula
from cktune.model.fusion import ACCUMULATOR, Fusion, Spread, fusion_of
from cktune.model.matrix import Tensor
from cktune.model.operands import OperandSpec, Role, operand_slots
from cktune.model.plan import Slot
from cktune.model.problem_base import LARGEST_SIZE, Product, Variant, spelt, whole
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType, Layout
from cktune.ops.elementwise import ELEMENTWISE

ELEMENTWISE_TYPES = DataType.FP32, DataType.FP16, DataType.BF16
_MOST_TENSORS = 8
_RESULT = "out"


@dataclass(frozen=True, init=False)
class ElementwiseProblem(AnyProblem):
    """`out = expression`, computed in fp32 over dense tensors of one shape and type.

    Its operands are the expression's names and `out`. As in an epilogue, `bias` and `row0` have
    only the last axis, and `col0` all the others.
    """

    op = ELEMENTWISE

    expression: str
    shape: tuple[int, ...]
    dtype: DataType

    def __init__(self, expression: str, shape: int | Sequence[int], dtype: object = "fp32") -> None:
        formula = Formula.parse(expression)
        if reserved := {ACCUMULATOR, _RESULT}.intersection(formula.names):
            raise InputError(f"{min(reserved)} cannot name a tensor of an elementwise problem.")
        sizes = shape if isinstance(shape, Sequence) else [shape]
        vars(self).update(
            expression=str(formula),
            shape=tuple(whole("shape", size) for size in sizes),
            dtype=DataType.of(dtype),
        )

    @property
    def variant(self) -> Variant:
        return Variant(self.dtype, self.dtype, self.dtype, Layout.DENSE, ELEMENTWISE)

    @property
    def fusion(self) -> Fusion:
        fusion = fusion_of(self.expression)
        assert fusion
        return fusion

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        shapes = {
            Spread.FULL: self.shape,
            Spread.ROW: self.shape[-1:],
            Spread.COLUMN: (*self.shape[:-1], 1),
        }
        return tuple(Tensor.of(x, self.dtype, shapes[Spread.of(x)]) for x in self.fusion.tensors)

    @property
    def operands(self) -> tuple[OperandSpec, ...]:
        """The result is in C's slot, and so a single input leaves B's empty."""
        slots = (slot for slot in operand_slots() if slot != Slot.C)
        operands = [OperandSpec(x.name, next(slots), x, broadcasts=True) for x in self.inputs]
        result = Tensor.of("C", self.dtype, self.shape)
        operands.append(OperandSpec(_RESULT, Slot.C, result, Role.OUTPUT))
        return tuple(sorted(operands, key=lambda operand: operand.slot))

    @property
    def product(self) -> Product:
        return Product(math.prod(self.shape[:-1]), self.shape[-1], 1, 1)

    @property
    def flops(self) -> int:
        operations = self.fusion.formula.fold(lambda _: 0, lambda _, parts: 1 + sum(parts))
        return max(operations, 1) * math.prod(self.shape)

    @property
    def title(self) -> str:
        return f"{self.expression} over {spelt(self.shape)}"

    def why_invalid(self) -> str | None:
        if not self.shape or min(self.shape) < 1 or math.prod(self.shape) > LARGEST_SIZE:
            return f"its sizes must be at least 1, and their product at most {LARGEST_SIZE}"
        if not 0 < len(self.fusion.tensors) <= _MOST_TENSORS:
            return f"the expression must name between 1 and {_MOST_TENSORS} tensors"
        if self.dtype not in ELEMENTWISE_TYPES:
            return f"an elementwise problem's type is {' or '.join(ELEMENTWISE_TYPES)}"
        return None
