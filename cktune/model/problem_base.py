"""The parts that problems are described with."""

import operator
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.model.operation_registry import default_op_for
from cktune.model.types import DataType, Direction, Layout

LARGEST_SIZE = 2**31 - 1


class Variant(NamedTuple):
    """What a problem asks of a kernel, whatever its sizes and its epilogue."""

    dtype: DataType
    b_dtype: DataType
    out_dtype: DataType
    layout: Layout
    op: str
    direction: Direction = Direction.NONE

    @property
    def unrounded(self) -> "Variant":
        """tf32 only allows a rounding, so a kernel for fp32 serves it too."""
        return self._replace(dtype=self.dtype.stored, b_dtype=self.b_dtype.stored)

    @property
    def fields(self) -> dict[str, Any]:
        """Without what may be left unsaid: no direction, and the layout's default operation."""
        fields = self._asdict()
        if self.direction is Direction.NONE:
            del fields["direction"]
        if self.op == default_op_for(self.layout):
            del fields["op"]
        return fields

    def __str__(self) -> str:
        words = [self.dtype if self.dtype is self.b_dtype else f"{self.dtype} x {self.b_dtype}"]
        if "op" in self.fields:
            words.append(self.op)
        if "op" not in self.fields or self.layout is not Layout.DENSE:
            words.append(self.layout)
        words.append(self.fields.get("direction", f"with {self.out_dtype} output"))
        return " ".join(words)


class Product(NamedTuple):
    """The sizes of the matrix product that a problem comes to."""

    m: int
    n: int
    k: int
    batch: int


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}.") from None


def spelt(value: Any) -> str:
    """A field's value as a workload writes it."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
