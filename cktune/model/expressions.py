"""Arithmetic that users write in their files. It is parsed and walked, never given to `eval`."""

import ast
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from cktune.errors import InputError, unknown_name
from cktune.model.plan import ceil_div, round_up

_LONGEST = 500
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "ceil_div": ceil_div,
    "round_up": round_up,
    "min": min,
    "max": max,
}
_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
}
_STRUCTURE = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.And, ast.Or, ast.IfExp, ast.Load)
_GRAMMAR = "Use + - * // % &, comparisons, and, or, not, if-else, " + ", ".join(_FUNCTIONS)


@dataclass(frozen=True)
class Expression:
    text: str
    names: frozenset[str]
    _tree: ast.expr = field(compare=False, repr=False)

    @classmethod
    def parse(cls, value: object, known: Collection[str]) -> Self:
        """`known` are the variables that it may use."""
        text = str(value).strip()
        if len(text) > _LONGEST:
            raise InputError(f"an expression may have up to {_LONGEST} characters.")
        try:
            tree = ast.parse(text, mode="eval").body
        except (SyntaxError, ValueError, MemoryError):
            raise InputError(f"{text!r} is not an expression. {_GRAMMAR}.") from None
        nodes = list(ast.walk(tree))
        if not all(map(_is_allowed, nodes)):
            raise InputError(f"{text!r} is more than arithmetic. {_GRAMMAR}.")
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
        if unknown := sorted(names - set(known)):
            raise InputError(f"in {text!r}: {unknown_name('name', unknown[0], known)}")
        return cls(text, frozenset(names), tree)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        try:
            return _evaluate(self._tree, values)
        except (ArithmeticError, TypeError, RecursionError) as error:
            raise InputError(f"{self.text!r} cannot be computed ({error})") from None


def _is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", None) in _FUNCTIONS and len(node.args) >= 2
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float | str)
    return type(node) in _OPERATORS or isinstance(node, (ast.Name, *_STRUCTURE))


def _evaluate(node: ast.expr, values: Mapping[str, Any]) -> Any:
    def number(child: ast.expr) -> Any:
        if isinstance(value := _evaluate(child, values), str):
            raise TypeError(f"{value!r} is not a number")
        return value

    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return values[name]
        case ast.BinOp(left, variant, right):
            return _OPERATORS[type(variant)](number(left), number(right))
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](number(operand))
        case ast.BoolOp(connective, terms):
            decisive = isinstance(connective, ast.Or)
            found = (value for value in map(number, terms[:-1]) if bool(value) is decisive)
            return number(terms[-1]) if (first_found := next(found, None)) is None else first_found
        case ast.IfExp(condition, if_true, if_false):
            return _evaluate(if_true if number(condition) else if_false, values)
        case ast.Call(ast.Name(function), arguments):
            return _FUNCTIONS[function](*map(number, arguments))
        case ast.Compare(first, relations, others):
            sides = [_evaluate(side, values) for side in (first, *others)]
            return all(_OPERATORS[type(r)](*sides[i : i + 2]) for i, r in enumerate(relations))
    raise AssertionError(node)
