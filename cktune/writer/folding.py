"""Builds expressions, with constant folding and range analysis of integers.

So a sampler's checks vanish where tiles fit a tensor, and a row is known to be aligned.
"""

import math
import operator
from collections.abc import Mapping, Sequence

from cktune.errors import InputError
from cktune.model.operators import Operator, Precedence
from cktune.writer.ir import Apply, Bounds, ElementType, Literal, Node, TileShape, Variable

_MOST_TERMS = 300
_IDENTITIES: Mapping[str, int] = {"+": 0, "-": 0, "*": 1, "//": 1, "|": 0, "^": 0}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor}


def fold(
    operation: Operator | None, operands: Sequence[Node], dtype: ElementType, shape: TileShape
) -> Node:
    """The operands' types and shapes have been checked."""
    known = [bounds for operand in operands if (bounds := operand.bounds)]
    bounds = dtype.limits
    if bounds and len(known) == len(operands):
        bounds = _within(_bounds(operation, known, dtype) or bounds, dtype)
        simpler = _simpler(operation, operands, known)
        if simpler and (simpler.dtype, simpler.shape) == (dtype, shape):
            return simpler
        if bounds.low == bounds.high and shape == Literal.shape:
            return Literal(bounds.low, dtype)
    terms = 1 + sum(operand.terms if isinstance(operand, Apply) else 1 for operand in operands)
    if terms > _MOST_TERMS:
        raise InputError(
            f"This expression has over {_MOST_TERMS} terms. Compute a part first with writer.tile."
        )
    return Apply(operation, tuple(operands), dtype, shape, bounds, terms)


def value_of(node: Node, values: Mapping[Variable, int]) -> int:
    """Evaluates an integer expression that depends only on the given variables."""

    def substituted(part: Node) -> Node:
        if isinstance(part, Apply):
            operands = [substituted(operand) for operand in part.operands]
            return fold(part.operation, operands, part.dtype, part.shape)
        return Literal(values[part], part.dtype) if isinstance(part, Variable) else part

    if not isinstance(result := substituted(node), Literal):
        raise InputError("A grid's size must come from integer arithmetic on tensors' sizes.")
    return int(result.value)


def _within(bounds: Bounds, dtype: ElementType) -> Bounds:
    """Overflow is undefined in the target languages, so a result may be taken to fit its type."""
    assert dtype.limits
    low, high = max(bounds.low, dtype.limits.low), min(bounds.high, dtype.limits.high)
    if low > high:
        raise InputError(f"A value overflows {dtype}. Cast its operands to int64 first.")
    return Bounds(low, high, abs(low) if low == high else bounds.multiple)


def _simpler(
    operation: Operator | None, operands: Sequence[Node], known: Sequence[Bounds]
) -> Node | None:
    """The operand that the result always equals, if there is one."""
    if operation is Operator.SELECT and known[0].low == known[0].high:
        return operands[1 if known[0].low else 2]
    if operation is None and isinstance(inner := operands[0], Apply) and not inner.operation:
        return inner.operands[0] if inner.operands[0].bounds == inner.bounds else None
    if operation is None or len(operands) != 2:
        return None
    is_truth = operands[0].dtype is ElementType.BOOL
    identity = 1 if operation is Operator.AND and is_truth else _IDENTITIES.get(operation)
    commutes = operation in ("+", "*", "&", "|", "^", "min", "max")
    for kept in (0, 1) if commutes else (0,):
        own, other = known[kept], known[1 - kept]
        if (
            other.low == other.high == identity
            or (operation is Operator.MIN and own.high <= other.low)
            or (operation is Operator.MAX and own.low >= other.high)
            or (operation is Operator.REMAINDER and own.low >= 0 and own.high < other.low)
        ):
            return operands[kept]
    return None


def _bounds(
    operation: Operator | None, known: Sequence[Bounds], dtype: ElementType
) -> Bounds | None:
    a, b = known[0], known[-1]
    common = math.gcd(a.multiple, b.multiple)
    corners = [(left, right) for left in a[:2] for right in b[:2]]
    exact = a.low == a.high and b.low == b.high
    match operation:
        case None:
            return a
        case Operator.ADD:
            return Bounds(a.low + b.low, a.high + b.high, common)
        case Operator.SUBTRACT:
            return Bounds(a.low - b.high, a.high - b.low, common)
        case Operator.NEGATE:
            return Bounds(-a.high, -a.low, a.multiple)
        case Operator.NOT if dtype is ElementType.BOOL:
            return Bounds(1 - a.high, 1 - a.low)
        case Operator.NOT:
            return Bounds(~a.high, ~a.low)
        case Operator.MULTIPLY:
            return _spanning([left * right for left, right in corners], a.multiple * b.multiple)
        case Operator.QUOTIENT if b.low > 0 or b.high < 0:
            return _spanning([_truncated(left, right) for left, right in corners])
        case Operator.REMAINDER if exact:
            return _spanning([a.low - b.low * _truncated(a.low, b.low)])
        case Operator.REMAINDER if a.low >= 0 and b.low > 0:
            return Bounds(0, min(a.high, b.high - 1), common)
        case Operator.MIN | Operator.MAX:
            pick = min if operation is Operator.MIN else max
            return Bounds(pick(a.low, b.low), pick(a.high, b.high), common)
        case Operator.SELECT:
            return _spanning([*known[1][:2], *b[:2]], math.gcd(known[1].multiple, b.multiple))
        case Operator.EQUAL | Operator.NOT_EQUAL if exact or a.high < b.low or b.high < a.low:
            return _spanning([(a.low == b.low) is (operation is Operator.EQUAL)])
        case _ if operation in _ORDERINGS:
            return _spanning([_ORDERINGS[operation](*corner) for corner in corners])
        case _ if operation.precedence is Precedence.LOGIC and (exact or dtype is ElementType.BOOL):
            return _spanning([_BITWISE[operation](*corner) for corner in corners])
    return None


def _spanning(values: Sequence[int], multiple: int = 1) -> Bounds:
    return Bounds(int(min(values)), int(max(values)), multiple)


def _truncated(dividend: int, divisor: int) -> int:
    """C's division, which rounds towards zero."""
    if not divisor:
        raise InputError("An integer is divided by zero.")
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)
