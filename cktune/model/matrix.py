"""How operands lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from cktune.errors import InputError
from cktune.model.types import DataType

Form = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape, and its strides in elements."""


@dataclass(frozen=True)
class Matrix:
    """One matrix, or a batch of them."""

    name: str
    dtype: DataType
    batch: int
    rows: int
    columns: int
    row_major: bool
    ld: int
    interleaved: bool = False
    """The batch lies side by side in the same lines, as a convolution's groups do. Otherwise its
    matrices follow one another."""

    @property
    def inner(self) -> int:
        """The length of a contiguous line."""
        return self.columns if self.row_major else self.rows

    @property
    def outer(self) -> int:
        """The number of lines in one matrix."""
        return self.rows if self.row_major else self.columns

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.rows, self.columns

    @property
    def logical_shape(self) -> tuple[int, ...]:
        """That of the array which a caller usually passes."""
        return self.shape if self.batch > 1 else self.shape[1:]

    @property
    def strides(self) -> tuple[int, int, int]:
        """Elements from one batch, row and column to the next."""
        batch = self.inner if self.interleaved else self.outer * self.ld
        return (batch, self.ld, 1) if self.row_major else (batch, 1, self.ld)

    @property
    def batch_step(self) -> int:
        """Elements from one product's matrix to the next's, which is none if they share it."""
        return self.strides[0] if self.batch > 1 else 0

    @property
    def span_bytes(self) -> int:
        """Bytes from the first element to the end of the last."""
        last_line = (self.batch - 1) * self.strides[0] + (self.outer - 1) * self.ld
        return self.bytes_of(last_line + self.inner)

    @property
    def payload_bytes(self) -> int:
        return self.bytes_of(self.batch * self.rows * self.columns)

    def bytes_of(self, elements: int) -> int:
        """Elements of under eight bits share bytes, and the last byte counts whole."""
        bits = self.dtype.bits
        return elements * (bits // 8) if bits % 8 == 0 else (elements * bits + 7) // 8


@dataclass(frozen=True)
class Tensor(Matrix):
    """A dense array of any rank, whose lines are its innermost axis."""

    forms: tuple[Form, ...] = ()
    """The ways in which a caller's array may describe it, the logical one first."""

    @property
    def logical_shape(self) -> tuple[int, ...]:
        return self.forms[0][0]

    @classmethod
    def of(cls, name: str, dtype: DataType, stored: Sequence[int], *forms: Form) -> Self:
        """`stored` is the shape in memory's order."""
        lines, length = math.prod(stored[:-1]), stored[-1]
        return cls(name, dtype, 1, lines, length, True, length, forms=(*forms, dense(stored)))


def dense(shape: Sequence[int]) -> Form:
    return tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def element_strides(array: Any) -> tuple[int, ...]:
    """The strides of a PyTorch tensor or a NumPy array, in elements."""
    if hasattr(array, "stride"):
        return tuple(array.stride())
    if any(stride % array.itemsize for stride in array.strides):
        raise InputError(f"Byte strides {array.strides} are not whole elements.")
    return tuple(stride // array.itemsize for stride in array.strides)
