"""What GEMMs, convolutions and elementwise problems have in common."""

import operator
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

from cktune.errors import InputError
from cktune.model.fusion import Fusion
from cktune.model.matrix import Matrix
from cktune.model.plan import Alignments, alignments_of
from cktune.model.types import DataType, Direction, Layout, Op

LARGEST_SIZE = 2**31 - 1


class Variant(NamedTuple):
    """What a problem asks of a kernel, whatever its sizes and its epilogue."""

    dtype: DataType
    b_dtype: DataType
    out_dtype: DataType
    layout: Layout
    direction: Direction = Direction.NONE

    @property
    def unrounded(self) -> "Variant":
        """tf32 only allows a rounding, so a kernel for fp32 serves it too."""
        return self._replace(dtype=self.dtype.stored, b_dtype=self.b_dtype.stored)

    @property
    def fields(self) -> dict[str, Any]:
        """Only a convolution has a direction."""
        return {name: value for name, value in self._asdict().items() if value != Direction.NONE}

    def __str__(self) -> str:
        types = self.dtype if self.dtype is self.b_dtype else f"{self.dtype} x {self.b_dtype}"
        if self.layout.op is Op.CONV:
            return f"{types} {self.layout} {self.direction}"
        return f"{types} {self.layout} with {self.out_dtype} output"


class Product(NamedTuple):
    """The sizes of the matrix product that a problem comes to."""

    m: int
    n: int
    k: int
    batch: int


class ProblemBase(ABC):
    """A kernel reads A, B and the extras, and writes C."""

    op: ClassVar[Op]
    transposed: frozenset[str] = frozenset()
    """The operands, of "A" and "B", that the caller has said they will pass transposed.

    It describes the caller's arrays and not the work, so it is no field of a problem: equality,
    rankings and JSON ignore it.
    """

    @property
    @abstractmethod
    def variant(self) -> Variant: ...

    @property
    @abstractmethod
    def operands(self) -> tuple[Matrix, Matrix, Matrix]: ...

    @property
    @abstractmethod
    def product(self) -> Product: ...

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def fusion(self) -> Fusion | None: ...

    @property
    @abstractmethod
    def d_tensors(self) -> tuple[Matrix, ...]:
        """What the formula reads beside A and B, in the order of their names."""

    @property
    @abstractmethod
    def title(self) -> str:
        """Its sizes, in a few characters."""

    @abstractmethod
    def why_invalid(self) -> str | None: ...

    @property
    def scales(self) -> tuple[Matrix, ...]:
        return ()

    @property
    def extras(self) -> tuple[Matrix, ...]:
        """Their addresses follow the workspace's."""
        return *self.scales, *self.d_tensors

    @property
    def reads_c(self) -> bool:
        return False

    @property
    def is_one_blas_call(self) -> bool:
        """Only then can the vendor's library write C itself, and so be dispatched."""
        return False

    @property
    def bytes_moved(self) -> int:
        """The least traffic: each input read once and the output written once."""
        a, b, c = self.operands
        total = sum(each.payload_bytes for each in (a, b, c, *self.d_tensors))
        return total + c.payload_bytes if self.reads_c else total

    def _alignments(self, offset: int) -> Alignments:
        """The alignments of operands that start `offset` elements into their allocations."""
        return alignments_of(offset * matrix.dtype.size for matrix in self.operands)

    def is_valid(self) -> bool:
        return self.why_invalid() is None

    def checked(self) -> Self:
        """The problem itself, or an InputError with the reason that it is not valid."""
        if reason := self.why_invalid():
            raise InputError(f"{self} is not valid: {reason}.")
        return self


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}.") from None


def spelt(value: Any) -> str:
    """A field's value as a workload writes it."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
