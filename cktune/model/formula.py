"""Elementwise formulas such as `gelu(acc + bias) * d0`: parsed, never evaluated as Python.

Every value in a formula is an fp32 number. A comparison gives 1 or 0, and any number but 0 is true.
"""

import ast
import math
import re
import struct
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self, TypeVar

from cktune.errors import InputError, unknown_name
from cktune.model.operators import FUNCTIONS, Operator, Precedence

T = TypeVar("T")

_DEEPEST = 32
_MOST_TERMS = 128
_LONGEST = 10_000
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,31}")
_GRAMMAR = "Use numbers, names, + - * /, one comparison at a time, and functions such as exp"

_OPERATORS: Mapping[type, Operator] = {
    ast.Add: Operator.ADD,
    ast.Sub: Operator.SUBTRACT,
    ast.Mult: Operator.MULTIPLY,
    ast.Div: Operator.DIVIDE,
    ast.Lt: Operator.LESS,
    ast.LtE: Operator.LESS_EQUAL,
    ast.Gt: Operator.GREATER,
    ast.GtE: Operator.GREATER_EQUAL,
    ast.Eq: Operator.EQUAL,
    ast.NotEq: Operator.NOT_EQUAL,
}
_SWAPPED: Mapping[str, str] = {
    **{same: same for same in ("+", "*", "==", "!=", "min", "max")},
    "<": ">",
    "<=": ">=",
    ">": "<",
    ">=": "<=",
}
"""What gives the same result from the two operands in the other order."""


@dataclass(frozen=True)
class FormulaCall:
    operation: Operator
    operands: tuple["Term", ...]


Term = FormulaCall | str | float


@dataclass(frozen=True)
class _Named:
    """One of Composable Kernel's operations."""

    operation: Operator | None
    d_tensors: int | None = 0
    """How many it takes after the accumulator. None is any number."""
    parameters: tuple[float, ...] = ()
    """The defaults of its last operands."""


_FP32_MAX = 3.4028234663852886e38
_NAMED: Mapping[str, _Named] = {
    "PassThrough": _Named(None),
    "Add": _Named(Operator.ADD, 1),
    "Multiply": _Named(Operator.MULTIPLY, 1),
    "MultiDAdd": _Named(Operator.ADD, None),
    "MultiDMultiply": _Named(Operator.MULTIPLY, None),
    "Scale": _Named(Operator.MULTIPLY, parameters=(1.0,)),
    "Clamp": _Named(Operator.CLAMP, parameters=(-_FP32_MAX, _FP32_MAX)),
    "ClippedRelu": _Named(Operator.CLAMP, parameters=(0.0, 1.0)),
    "LeakyRelu": _Named(Operator.LEAKY_RELU, parameters=(0.01,)),
    "Elu": _Named(Operator.ELU, parameters=(1.0,)),
    "Relu": _Named(Operator.RELU),
    "Gelu": _Named(Operator.GELU),
    "FastGelu": _Named(Operator.FAST_GELU),
    "Sigmoid": _Named(Operator.SIGMOID),
    "Tanh": _Named(Operator.TANH),
    "Swish": _Named(Operator.SILU),
    "Silu": _Named(Operator.SILU),
    "HardSwish": _Named(Operator.HARD_SWISH),
    "Exp": _Named(Operator.EXP),
    "Log": _Named(Operator.LOG),
}


@dataclass(frozen=True)
class Formula:
    """Spellings that differ in spaces, brackets, aliases or the order of two operands are equal.

    Sums are never regrouped, since that would change how they round.
    """

    root: Term

    @classmethod
    def parse(cls, text: str, known: Collection[str] | None = None, d_tensors: int = 2) -> Self:
        """`known` are the names that it may use; None allows any.

        One of CK's names alone applies to `acc`. MultiDAdd and MultiDMultiply then also take
        `d_tensors` operands, from `d0` on.
        """
        text = str(text).strip()
        if named := _NAMED.get(text):
            count = d_tensors if named.d_tensors is None else named.d_tensors
            text = f"{text}({', '.join(['acc', *(f'd{i}' for i in range(count))])})"
        formula = cls(_term(_syntax_tree(text), 0))
        if formula.fold(lambda _: 1, lambda _, sizes: 1 + sum(sizes)) > _MOST_TERMS:
            raise InputError(f"An expression may have up to {_MOST_TERMS} terms.")
        if known is not None and (unknown := [n for n in formula.names if n not in known]):
            raise unknown_name("name", unknown[0], known)
        return formula

    @property
    def names(self) -> tuple[str, ...]:
        """Its variables, sorted. Generated code takes them in this order."""
        found: set[str] = self.fold(
            lambda leaf: {leaf} if isinstance(leaf, str) else set(),
            lambda _, parts: set().union(*parts),
        )
        return tuple(sorted(found))

    def fold(
        self, leaf: Callable[[str | float], T], call: Callable[[Operator, Sequence[T]], T]
    ) -> T:
        """Computes a value for each name and number, and from those one for each operation."""
        if isinstance(self.root, FormulaCall):
            parts = [Formula(operand).fold(leaf, call) for operand in self.root.operands]
            return call(self.root.operation, parts)
        return leaf(self.root)

    def __str__(self) -> str:
        """The canonical spelling, which parses to an equal formula."""
        return self.fold(_spell_leaf, _spell_call)[0]


def shortest_fp32(value: float) -> float:
    """The number of fewest digits that rounds to the same fp32 value."""

    def rounded(number: float) -> float:
        try:
            return float(struct.unpack("<f", struct.pack("<f", number))[0])
        except (OverflowError, struct.error):
            return math.inf

    if not math.isfinite(exact := rounded(value)):
        raise InputError("A constant must be a finite number within the range of fp32.")
    shortened = (float(f"{exact:.{digits}g}") for digits in range(1, 10))
    return next(number for number in shortened if rounded(number) == exact)


def _syntax_tree(text: str) -> ast.expr:
    if len(text) > _LONGEST:
        raise InputError(f"An expression may have up to {_LONGEST:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode="eval").body
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    except (SyntaxError, ValueError) as error:
        if "nested" in str(error):
            raise _too_deep() from None
        raise InputError(f"{_quoted(text)} is not an expression. {_GRAMMAR}.") from None


def _term(node: ast.expr, depth: int) -> Term:
    if depth > _DEEPEST:
        raise _too_deep()

    def terms(*children: ast.expr) -> list[Term]:
        return [_term(child, depth + 1) for child in children]

    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            return shortest_fp32(value)
        case ast.Name(name):
            return _variable(name)
        case ast.UnaryOp(ast.USub(), ast.Constant() as number):
            return _call(Operator.NEGATE, _term(number, depth))
        case ast.UnaryOp(ast.USub(), operand):
            return _call(Operator.NEGATE, *terms(operand))
        case ast.UnaryOp(ast.UAdd(), operand):
            return terms(operand)[0]
        case ast.BinOp(_, ast.Pow() | ast.BitXor(), _):
            raise InputError("An expression has no powers. Write x * x, sqrt(x) or exp(x).")
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if (
            type(sign) in _OPERATORS
        ):
            return _call(_OPERATORS[type(sign)], *terms(left, right))
        case ast.Call(ast.Name(name), arguments, []):
            if name not in _NAMED and name not in FUNCTIONS:
                raise unknown_name("function", name, [*FUNCTIONS, *_NAMED])
            return _function(name, terms(*arguments))
    raise InputError(f"An expression cannot hold that kind of Python syntax. {_GRAMMAR}.")


def _variable(name: str) -> str:
    if name in FUNCTIONS or name in _NAMED:
        raise InputError(f"{name} is a function. Give it operands, as in {name}(a).")
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{_quoted(name)} is not a name: a letter, then up to 31 letters, digits or _."
        )
    return name


def _function(name: str, operands: list[Term]) -> Term:
    named = _NAMED.get(name) or _Named(Operator(name))
    operation = named.operation
    if operation and named.d_tensors is None and operands:
        return reduce(lambda left, right: _call(operation, left, right), operands)
    arity = operation.arity if operation else 1
    if len(operands) + len(named.parameters) == arity:
        operands += map(shortest_fp32, named.parameters)
    if len(operands) != arity:
        noun = "operands" if arity > 1 else "operand"
        raise InputError(f"{name} takes {arity} {noun}, not {len(operands)}.")
    return _call(operation, *operands) if operation else operands[0]


def _call(operation: Operator, *operands: Term) -> Term:
    if operation is Operator.NEGATE and isinstance(operands[0], float):
        return 0.0 - operands[0]  # Zero stays unsigned, so equal formulas have one spelling.
    if operation in _SWAPPED and _rank(operands[1]) < _rank(operands[0]):
        operation, operands = Operator(_SWAPPED[operation]), operands[::-1]
    call = FormulaCall(operation, operands)
    if _depth(call) > _DEEPEST:
        raise _too_deep()
    return call


def _depth(term: Term) -> int:
    return 1 + max(map(_depth, term.operands)) if isinstance(term, FormulaCall) else 0


def _rank(term: Term) -> tuple[int, bool, str]:
    """Deep terms come first and numbers last, as people tend to write them."""
    return -_depth(term), isinstance(term, float), str(Formula(term))


def _spell_leaf(leaf: str | float) -> tuple[str, int]:
    return leaf if isinstance(leaf, str) else repr(leaf).removesuffix(".0"), Precedence.ATOM


def _spell_call(operation: Operator, operands: Sequence[tuple[str, int]]) -> tuple[str, int]:
    own = operation.precedence

    def operand(index: int, loosest: int) -> str:
        text, precedence = operands[index]
        return text if precedence >= loosest else f"({text})"

    if own is Precedence.ATOM:
        return f"{operation}({', '.join(text for text, _ in operands)})", own
    if own is Precedence.SIGN:
        return f"-{operand(0, own + 1)}", own
    left = operand(0, max(own, Precedence.SUM))  # Python would chain two comparisons.
    return f"{left} {operation} {operand(1, own + 1)}", own


def _too_deep() -> InputError:
    return InputError(f"The expression is too deep. It may nest up to {_DEEPEST} operations.")


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
