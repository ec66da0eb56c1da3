"""The intermediate representation: expressions over tiles, and six kinds of statement.

An expression stands for the element at row `y` and column `x`. A variable of one row or one column
ignores that index, and broadcasting needs nothing more.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import NamedTuple, Self

from cktune.errors import InputError
from cktune.model.operators import Operator
from cktune.model.types import Choice, DataType


class ElementType(Choice):
    BOOL = "bool"
    INT8 = "int8"
    INT32 = "int32"
    INT64 = "int64"
    FP16 = "fp16"
    BF16 = "bf16"
    FP32 = "fp32"

    @classmethod
    def _missing_(cls, value: object) -> Self:
        try:
            name = DataType.of(value).value
        except InputError:
            name = str(value)
        return super()._missing_(name)

    @property
    def size(self) -> int:
        return {"bool": 1, "int64": 8}.get(self) or DataType(self.value).size

    @property
    def limits(self) -> "Bounds | None":
        """None for the floating-point types."""
        if self is ElementType.BOOL:
            return Bounds(0, 1)
        half = 1 << 8 * self.size - 1
        return Bounds(-half, half - 1) if self.startswith("int") else None


class Bounds(NamedTuple):
    """What is known about an integer at compile time."""

    low: int
    high: int
    multiple: int = 1


class TileShape(NamedTuple):
    height: int = 1
    width: int = 1

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"


SCALAR = TileShape()


@dataclass(frozen=True)
class Literal:
    value: int | float
    dtype: ElementType
    shape = SCALAR

    @property
    def bounds(self) -> Bounds | None:
        whole = int(self.value)
        return Bounds(whole, whole, abs(whole)) if self.dtype.limits else None


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    dtype: ElementType
    shape: TileShape = SCALAR
    bounds: Bounds | None = None


@dataclass(frozen=True)
class Apply:
    operation: Operator | None
    """None converts the one operand to `dtype`."""
    operands: tuple["Node", ...]
    dtype: ElementType
    shape: TileShape
    bounds: Bounds | None
    terms: int
    """Its length when printed, where a part that is used twice appears twice."""


Node = Literal | Variable | Apply


@dataclass(frozen=True)
class Storage:
    """The memory of a tensor argument, which is packed in C order."""

    name: str
    id: int
    dtype: ElementType
    shape: tuple[int | str, ...]
    """A name stands for a size that is given at launch."""

    @property
    def pointer(self) -> str:
        return f"{self.name}_data"


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class Declare:
    variable: Variable
    value: Node | tuple[Literal, ...] | None = None
    """A value, or each element in turn. Either makes the variable a constant."""


@dataclass(frozen=True)
class Assign:
    variable: Variable
    value: Node


@dataclass(frozen=True)
class Transfer:
    """Moves the element at (y, x), or the whole of row y, between a tile and memory."""

    storing: bool
    tile: Variable
    storage: Storage
    offset: Node
    count: int
    alignment: int
    """The bytes that one instruction may move."""


@dataclass(frozen=True)
class If:
    condition: Node
    then: tuple["Statement", ...]
    otherwise: tuple["Statement", ...] = ()


@dataclass(frozen=True)
class For:
    counter: Variable
    start: Node
    stop: Node
    step: int
    body: tuple["Statement", ...]
    unrolled: bool = False
    """A loop over a tile must be unrolled, or the tile would spill to local memory."""


Statement = Comment | Declare | Assign | Transfer | If | For


def walk(part: object) -> Iterator[object]:
    """A statement or an expression, or a tuple of them, and everything within, in order."""
    if isinstance(part, tuple):
        for item in part:
            yield from walk(item)
    elif is_dataclass(part):
        yield part
        for field in fields(part):
            yield from walk(getattr(part, field.name))


def variables(part: object) -> list[Variable]:
    """Each once, in order of first use."""
    return list(dict.fromkeys(found for found in walk(part) if isinstance(found, Variable)))
