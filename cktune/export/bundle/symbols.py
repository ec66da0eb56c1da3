"""Symbolic numbers, which record how they were computed and what they were compared with."""

import operator
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np


class Operator(IntEnum):
    """Numbered as in native/export/bundle/src/formulas.h."""

    INTEGER = 0
    REAL = 1
    M = 2
    ALPHA = 3
    BETA = 4
    ADD = 5
    SUBTRACT = 6
    MULTIPLY = 7
    FLOOR_DIVIDE = 8
    MODULO = 9
    AND = 10
    ABSOLUTE = 11
    TRUNCATE = 12
    IS_INTEGER = 13
    LESS = 14
    EQUAL = 15


_FUNCTIONS: Mapping[Operator, Callable[[Any, Any], Any]] = {
    Operator.ADD: operator.add,
    Operator.SUBTRACT: operator.sub,
    Operator.MULTIPLY: operator.mul,
    Operator.FLOOR_DIVIDE: operator.floordiv,
    Operator.MODULO: operator.mod,
    Operator.AND: operator.and_,
    Operator.ABSOLUTE: lambda x, _: abs(x),
    Operator.TRUNCATE: lambda x, _: x.astype(np.int64) if np.ndim(x) else int(x),
    Operator.IS_INTEGER: lambda x, _: x % 1 == 0,
    Operator.LESS: operator.lt,
    Operator.EQUAL: operator.eq,
}
_INTEGER_ONLY = Operator.FLOOR_DIVIDE, Operator.MODULO, Operator.AND


class Formula(NamedTuple):
    operator: Operator
    is_real: bool
    left: Any = 0
    """A constant's value, and otherwise an earlier formula's index."""
    right: int = 0


class Guard(NamedTuple):
    formula: int
    holds: bool


class Formulas:
    """Every formula of a bundle, each once."""

    def __init__(self) -> None:
        self.all: list[Formula] = []
        self._indices: dict[Formula, int] = {}

    def add(self, formula: Formula) -> int:
        if (index := self._indices.setdefault(formula, len(self.all))) == len(self.all):
            self.all.append(formula)
        return index

    def index_of(self, number: "Symbol | float") -> int:
        if isinstance(number, Symbol):
            return number.index
        if isinstance(number, float):
            return self.add(Formula(Operator.REAL, True, number))
        if not -(2**63) <= (whole := operator.index(number)) < 2**63:
            raise TypeError(f"{whole} needs more than 64 bits")
        return self.add(Formula(Operator.INTEGER, False, int(whole)))


class Evaluation:
    """The formulas' values for some M, alpha and beta, which may be arrays."""

    def __init__(self, formulas: Formulas, m: Any, alpha: Any, beta: Any) -> None:
        self._formulas = formulas
        self._variables = {Operator.M: m, Operator.ALPHA: alpha, Operator.BETA: beta}
        self._values: dict[int, Any] = {}

    def __getitem__(self, index: int) -> Any:
        if index not in self._values:
            kind, _, left, right = self._formulas.all[index]
            if kind in _FUNCTIONS:
                self._values[index] = _FUNCTIONS[kind](self[left], self[right])
            else:
                self._values[index] = self._variables.get(kind, left)
        return self._values[index]


class Trace:
    """One traced run of a function. Its result is valid for all values that pass its guards."""

    def __init__(self, formulas: Formulas) -> None:
        self.formulas = formulas
        self.guards: dict[Guard, None] = {}  # In order, since one may guard the next's division.

    def variable(self, kind: Operator, value: float) -> "Symbol":
        return Symbol(self, self.formulas.add(Formula(kind, isinstance(value, float))), value)

    def compute(self, kind: Operator, left: Any, right: Any) -> "Symbol":
        indices = self.formulas.index_of(left), self.formulas.index_of(right)
        value = _FUNCTIONS[kind](getattr(left, "value", left), getattr(right, "value", right))
        if (is_real := isinstance(value, float)) and kind in _INTEGER_ONLY:
            raise TypeError("alpha and beta cannot be divided")
        return Symbol(self, self.formulas.add(Formula(kind, is_real, *indices)), value)

    def decide(self, kind: Operator, left: Any, right: Any) -> bool:
        test = self.compute(kind, left, right)
        self.guards[Guard(test.index, bool(test.value))] = None
        return bool(test.value)


def _arithmetic(kind: Operator) -> tuple[Callable[..., "Symbol"], Callable[..., "Symbol"]]:
    return (
        lambda self, other: self.trace.compute(kind, self, other),
        lambda self, other: self.trace.compute(kind, other, self),
    )


class Symbol:
    """A symbolic number. It cannot be converted to `int` or hashed.

    So code that would lose track of it, such as `range` or a cache, raises a TypeError instead of
    producing a wrong formula.
    """

    __slots__ = "index", "trace", "value"

    def __init__(self, trace: Trace, index: int, value: float) -> None:
        self.trace, self.index, self.value = trace, index, value

    __add__, __radd__ = _arithmetic(Operator.ADD)
    __sub__, __rsub__ = _arithmetic(Operator.SUBTRACT)
    __mul__, __rmul__ = _arithmetic(Operator.MULTIPLY)
    __floordiv__, __rfloordiv__ = _arithmetic(Operator.FLOOR_DIVIDE)
    __mod__, __rmod__ = _arithmetic(Operator.MODULO)
    __and__, __rand__ = _arithmetic(Operator.AND)

    def __neg__(self) -> "Symbol":
        return self.trace.compute(Operator.MULTIPLY, self, -1)

    def __lshift__(self, bits: int) -> "Symbol":
        return self.trace.compute(Operator.MULTIPLY, self, 1 << bits)

    def __rshift__(self, bits: int) -> "Symbol":
        return self.trace.compute(Operator.FLOOR_DIVIDE, self, 1 << bits)

    def __abs__(self) -> "Symbol":
        return self.trace.compute(Operator.ABSOLUTE, self, self)

    def __trunc__(self) -> "Symbol":
        return self.trace.compute(Operator.TRUNCATE, self, self)

    def __int__(self) -> int:
        raise TypeError("int() cannot be traced")

    def is_integer(self) -> bool:
        return self.trace.decide(Operator.IS_INTEGER, self, self)

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: object) -> bool:
        is_number = isinstance(other, Symbol | int | float)
        return is_number and self.trace.decide(Operator.EQUAL, self, other)

    def __lt__(self, other: Any) -> bool:
        return self.trace.decide(Operator.LESS, self, other)

    def __gt__(self, other: Any) -> bool:
        return self.trace.decide(Operator.LESS, other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __format__(self, _: str) -> str:
        """A reason is kept for a whole range of values, so it must not quote one of them."""
        kind = self.trace.formulas.all[self.index].operator
        return {Operator.M: "M", Operator.ALPHA: "alpha", Operator.BETA: "beta"}.get(kind, "...")
