"""Tiles: typed values in registers, and the operations on them."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from cktune.errors import InputError
from cktune.model.formula import Formula, shortest_fp32
from cktune.model.operators import Operator, Precedence
from cktune.wording import counted
from cktune.writer.folding import fold
from cktune.writer.ir import ElementType, Literal, Node, TileShape

_BOOL, _FP32 = ElementType.BOOL, ElementType.FP32
_WHOLE = (ElementType.INT32, ElementType.INT64)
_DOMAINS: Mapping[str, Sequence[ElementType]] = {
    **dict.fromkeys(("+", "-", "*", "negate", "min", "max", "clamp"), (_FP32, *_WHOLE)),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), (_FP32, *_WHOLE)),
    **dict.fromkeys(("//", "%"), _WHOLE),
    **dict.fromkeys(("&", "|", "^", "~"), (_BOOL, *_WHOLE)),
    "select": tuple(ElementType),
}
"""The types that each operation takes. The rest take fp32 alone."""


def _operator(spelling: str, reflected: bool = False) -> Callable[["Tile", "Value"], "Tile"]:
    def method(own: "Tile", other: "Value") -> "Tile":
        return apply(spelling, other, own) if reflected else apply(spelling, own, other)

    return method


class Tile:
    """`height` rows of `width` elements. An operation writes no code until its result is used."""

    def __init__(self, node: Node, snapshot: Callable[["Tile"], "Tile"] | None = None) -> None:
        self.node = node
        self.snapshot = snapshot
        """Set for a variable. Expressions that read it are evaluated before it can change."""

    @property
    def dtype(self) -> ElementType:
        return self.node.dtype

    @property
    def shape(self) -> TileShape:
        return self.node.shape

    def cast(self, dtype: object) -> "Tile":
        """Casts to floating point round to nearest. Casts to integers truncate and saturate."""
        to, own = ElementType.of(dtype), self.dtype
        if to is own:
            return self.frozen()
        if {own, to} & {ElementType.FP16, ElementType.BF16} and _FP32 not in (own, to):
            return self.cast(_FP32).cast(to)
        if (own, to) == (_FP32, ElementType.INT64):
            raise InputError("fp32 has no cast to int64. Cast it to int32 first.")
        if (own, to) in ((_FP32, ElementType.INT8), (ElementType.INT8, _BOOL)):
            return self.cast(ElementType.INT32).cast(to)
        if to is _BOOL:
            return self != 0
        fitting = self
        if own.limits and to.limits and to.size < own.size:
            fitting = apply("clamp", self, to.limits.low, to.limits.high)
        return _result(None, [fitting], to)

    def frozen(self) -> "Tile":
        """A copy of its current value."""
        return self.snapshot(self) if self.snapshot else self

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", reflected=True)
    __lt__, __le__, __gt__, __ge__ = (
        _operator("<"),
        _operator("<="),
        _operator(">"),
        _operator(">="),
    )
    __array_ufunc__ = None  # A NumPy scalar on the left then defers to the methods here.

    def __eq__(self, other: "Value") -> "Tile":  # type: ignore[override]
        return apply("==", self, other)

    def __ne__(self, other: "Value") -> "Tile":  # type: ignore[override]
        return apply("!=", self, other)

    def __neg__(self) -> "Tile":
        return apply("negate", self)

    def __invert__(self) -> "Tile":
        return apply("~", self)

    def __bool__(self) -> NoReturn:
        raise InputError("A tile has no value until the kernel runs. Use writer.if_, &, | and ~.")

    def __repr__(self) -> str:
        return f"<{self.shape} tile of {self.dtype}>"


Value = Tile | float
"""A Python number takes the type of the tile beside it."""


def apply(function: str, *operands: Value) -> Tile:
    """An elementwise function, such as `exp`. A side of one element broadcasts."""
    operation = Operator.of(function)
    if len(operands) != operation.arity:
        raise InputError(
            f"{operation} takes {counted(operation.arity, 'operand')}, not {len(operands)}."
        )
    condition = [as_tile(operands[0], _BOOL)] if operation is Operator.SELECT else []
    values, domain = operands[len(condition) :], _DOMAINS.get(operation, (_FP32,))
    dtype = common_type(values) if len(domain) > 1 else _FP32
    tiles = [as_tile(value, dtype, f"An operand of {operation}") for value in values]
    if dtype not in domain:
        raise InputError(f"{operation} takes {' or '.join(domain)}, not {dtype}. Cast it first.")
    if operation is Operator.CLAMP:
        return apply("min", apply("max", *tiles[:2]), tiles[2])
    if operation in ("//", "%") and tiles[1].node.bounds == (0, 0, 0):
        raise InputError("An integer is divided by zero.")
    compares = operation.precedence is Precedence.COMPARISON
    return _result(operation, [*condition, *tiles], _BOOL if compares else dtype)


def compute(formula: Formula, values: Mapping[str, Tile]) -> Tile:
    """The formula's fp32 result, from tiles of any type."""

    def leaf(term: str | float) -> Tile:
        return values[term].cast(_FP32) if isinstance(term, str) else as_tile(term)

    def call(operation: Operator, operands: Sequence[Tile]) -> Tile:
        types = [_BOOL if operation is Operator.SELECT else _FP32, _FP32, _FP32]
        return apply(operation, *map(Tile.cast, operands, types))

    return formula.fold(leaf, call).cast(_FP32)


def common_type(values: Sequence[Value]) -> ElementType:
    """The type of the first tile, or else the one that suits the Python numbers."""
    if tiles := [value for value in values if isinstance(value, Tile)]:
        return tiles[0].dtype
    if all(isinstance(value, bool) for value in values):
        return _BOOL
    if all(isinstance(value, numbers.Integral) for value in values):
        fits_int32 = all(-(1 << 31) <= value < 1 << 31 for value in values)
        return ElementType.INT32 if fits_int32 else ElementType.INT64
    return _FP32


def as_tile(value: Value, dtype: ElementType | None = None, role: str = "The value") -> Tile:
    dtype = dtype or common_type([value])
    if isinstance(value, Tile):
        if value.dtype is not dtype:
            raise InputError(f"{role} is {value.dtype} where {dtype} is needed. Cast it first.")
        return value
    if not isinstance(value, numbers.Real):
        raise InputError(f"{role} must be a tile or a number, not {value!r}.")
    if not (limits := dtype.limits):
        return Tile(Literal(shortest_fp32(value), _FP32)).cast(dtype)
    if not (isinstance(value, numbers.Integral) and limits.low <= int(value) <= limits.high):
        raise InputError(f"{role} is {value!r}, which {dtype} cannot hold.")
    return Tile(Literal(int(value), dtype))


def as_index(value: Tile | int, role: str) -> Tile:
    tile = as_tile(value, role=role)
    if tile.dtype not in _WHOLE or tile.shape != Literal.shape:
        raise InputError(f"{role} must be one int32 or int64, not {tile!r}.")
    return tile.frozen()


def broadcast(*shapes: TileShape) -> TileShape:
    result = TileShape(*map(max, zip(*shapes, strict=True)))
    if any(side not in (1, most) for one in shapes for side, most in zip(one, result, strict=True)):
        raise InputError(f"Tiles of {' and '.join(map(str, shapes))} do not broadcast together.")
    return result


def _result(operation: Operator | None, operands: Sequence[Tile], dtype: ElementType) -> Tile:
    shape = broadcast(*(tile.shape for tile in operands))
    result = Tile(fold(operation, [tile.node for tile in operands], dtype, shape))
    snapshot = next((tile.snapshot for tile in operands if tile.snapshot), None)
    return snapshot(result) if snapshot else result
