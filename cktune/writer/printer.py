"""Prints the intermediate representation. The languages differ here only in a few keywords."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from cktune.model.operators import Operator, Precedence
from cktune.writer.ir import (
    SCALAR,
    Apply,
    Assign,
    Comment,
    Declare,
    ElementType,
    For,
    If,
    Literal,
    Node,
    Statement,
    Transfer,
    Variable,
)

_WIDTH = 100
_BOOL, _FP32 = ElementType.BOOL, ElementType.FP32
_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int32": "int",
    "int64": "long long",
    "fp16": "fp16_bits",
    "bf16": "bf16_bits",
    "fp32": "float",
}
_OPENCL_TYPES = _TYPES | {"int8": "char", "int64": "long"}
_SYMBOLS = {"//": "/", "negate": "-"}
_TRUTH_SYMBOLS = {"&": "&&", "|": "||", "~": "!"}


@dataclass(frozen=True)
class Printer:
    opencl: bool = False

    def type_name(self, dtype: ElementType) -> str:
        return (_OPENCL_TYPES if self.opencl else _TYPES)[dtype]

    def lines(self, statements: Sequence[Statement]) -> list[str]:
        return list(chain.from_iterable(map(self._statement, statements)))

    def expression(self, node: Node) -> str:
        if isinstance(node, Literal):
            return self._literal(node)
        if isinstance(node, Variable):
            return node.name + _subscripts(node, "y", "x")
        operation, first = node.operation, node.operands[0]
        if operation is None and not first.dtype.limits:
            return f"{first.dtype}_to_{node.dtype}({self.expression(first)})"
        if operation is None:
            return f"({self.type_name(node.dtype)}){self._operand(first, Precedence.ATOM)}"
        if operation is Operator.SELECT and node.dtype is not _FP32:
            return "({} ? {} : {})".format(*map(self.expression, node.operands))
        own = operation.precedence
        if own is Precedence.ATOM:
            suffix = "fp32" if node.dtype is _FP32 else "whole"
            return f"{operation}_{suffix}({', '.join(map(self.expression, node.operands))})"
        symbol = (_TRUTH_SYMBOLS if node.dtype is _BOOL else _SYMBOLS).get(operation, operation)
        if own is Precedence.SIGN:
            return symbol + self._operand(first, Precedence.ATOM)
        # Few remember the precedence of C's logical operators, so mixed ones get brackets.
        chained = isinstance(first, Apply) and first.operation is operation
        left = self._operand(first, own if chained or own > Precedence.COMPARISON else own + 1)
        return f"{left} {symbol} {self._operand(node.operands[1], own + 1)}"

    def _operand(self, node: Node, loosest: int) -> str:
        text, precedence = self.expression(node), Precedence.ATOM
        if isinstance(node, Apply) and node.operation:
            precedence = node.operation.precedence
        elif text.startswith("-"):
            precedence = Precedence.SIGN
        return text if precedence >= loosest else f"({text})"

    def _literal(self, literal: Literal) -> str:
        value, dtype = literal.value, literal.dtype
        if dtype is _FP32:
            return f"{float(value)!r}f"
        if dtype is _BOOL:
            return "true" if value else "false"
        suffix = "" if dtype is not ElementType.INT64 else "L" if self.opencl else "LL"
        if dtype.size >= 4 and dtype.limits and value == dtype.limits.low:
            return (
                f"({value + 1}{suffix} - 1)"  # As a literal, its magnitude would have a wider type.
            )
        return f"{value}{suffix}"

    def _statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Comment(text):
                yield from ("", f"// {text}")
            case Declare():
                yield from self._declaration(statement)
            case Assign(variable, value):
                lines = [f"{self.expression(variable)} = {self.expression(value)};"]
                for counter, count in (("x", variable.shape.width), ("y", variable.shape.height)):
                    lines = nested(f"EACH({counter}, {count})", lines) if count > 1 else lines
                yield from lines
            case Transfer():
                yield from self._transfer(statement)
            case If(condition, then, ()):
                yield from nested(f"if ({self.expression(condition)})", self.lines(then))
            case If(condition, then, otherwise):
                yield f"if ({self.expression(condition)}) {{"
                yield from (*indented(self.lines(then)), "} else {")
                yield from (*indented(self.lines(otherwise)), "}")
            case For(counter, _, stop, _, body, unrolled=True):
                yield from nested(
                    f"EACH({counter.name}, {self.expression(stop)})", self.lines(body)
                )
            case For(counter, start, stop, step, body):
                name, end = counter.name, self._operand(stop, Precedence.SUM)
                first = f"{self.type_name(counter.dtype)} {name} = {self.expression(start)}"
                yield from nested(
                    f"for ({first}; {name} < {end}; {name} += {step})", self.lines(body)
                )

    def _declaration(self, declaration: Declare) -> Iterator[str]:
        variable, value = declaration.variable, declaration.value
        head = f"{self.type_name(variable.dtype)} {variable.name}"
        head += _subscripts(variable, *variable.shape)
        if isinstance(value, tuple):
            items, (height, width) = list(map(self._literal, value)), variable.shape
            if height > 1 and width > 1:
                items = [_braced(items[at : at + width]) for at in range(0, len(items), width)]
            yield f"const {head} = {items[0] if variable.shape == SCALAR else _braced(items)};"
        elif value and variable.shape == SCALAR:
            yield f"const {head} = {self.expression(value)};"
        else:
            yield f"{head};"
            yield from self._statement(Assign(variable, value)) if value else ()

    def _transfer(self, transfer: Transfer) -> list[str]:
        tile, count = transfer.tile, transfer.count
        memory = f"{transfer.storage.pointer}[{self.expression(transfer.offset)}]"
        element = self.expression(tile)
        row = f"{tile.name}[y]" if tile.shape.height > 1 else tile.name
        if not self.opencl:
            sides = [f"&{element}" if count == 1 else row, f"&{memory}"]
            function, (to, source) = ("store", sides[::-1]) if transfer.storing else ("load", sides)
            return [f"{function}<{count}, {transfer.alignment}>({to}, {source});"]
        if count == 1:
            return [f"{memory} = {element};" if transfer.storing else f"{element} = {memory};"]
        lanes = min(count & -count, 16 // tile.dtype.size)
        if lanes == 1:
            index, there = "x", f"(&{memory})[x]"
            line = f"{there} = {element};" if transfer.storing else f"{element} = {there};"
        else:
            index = "part" if count > lanes else "0"
            to, source = (f"&{memory}", row) if transfer.storing else (row, f"&{memory}")
            line = f"vstore{lanes}(vload{lanes}({index}, {source}), {index}, {to});"
        return nested(f"EACH({index}, {count // lanes})", [line]) if count > lanes else [line]


def nested(head: str, body: Sequence[str]) -> list[str]:
    if len(body) == 1 and len(head) + len(body[0]) < _WIDTH - 8 and not _declares(body[0]):
        return [f"{head} {body[0]}"]
    return [f"{head} {{", *indented(body), "}"]


def indented(lines: Sequence[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def _declares(line: str) -> bool:
    return line.partition(" ")[0] in ("const", "signed", *_OPENCL_TYPES.values())


def _subscripts(variable: Variable, row: object, column: object) -> str:
    pairs = zip((row, column), variable.shape, strict=True)
    return "".join(f"[{index}]" for index, side in pairs if side > 1)


def _braced(items: Sequence[str]) -> str:
    return f"{{{', '.join(items)}}}"
