"""What a formula means, in NumPy's float64. It shares no arithmetic with generated code."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from cktune.errors import InputError
from cktune.model.formula import Formula
from cktune.model.operators import Operator

Array = npt.NDArray[np.float64]

_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_MEANINGS: Mapping[Operator, Callable[..., Any]] = {
    Operator.ADD: np.add,
    Operator.SUBTRACT: np.subtract,
    Operator.MULTIPLY: np.multiply,
    Operator.DIVIDE: np.divide,
    Operator.NEGATE: np.negative,
    Operator.LESS: np.less,
    Operator.LESS_EQUAL: np.less_equal,
    Operator.GREATER: np.greater,
    Operator.GREATER_EQUAL: np.greater_equal,
    Operator.EQUAL: np.equal,
    Operator.NOT_EQUAL: np.not_equal,
    Operator.SELECT: np.where,
    Operator.MIN: np.minimum,
    Operator.MAX: np.maximum,
    Operator.CLAMP: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    Operator.ABS: np.abs,
    Operator.FLOOR: np.floor,
    Operator.ROUND: np.rint,
    Operator.SQRT: np.sqrt,
    Operator.EXP: np.exp,
    Operator.LOG: np.log,
    Operator.TANH: np.tanh,
    Operator.ERF: np.vectorize(math.erf, otypes=[float]),
    Operator.SIGMOID: _sigmoid,
    Operator.RELU: lambda x: np.maximum(x, 0),
    Operator.LEAKY_RELU: lambda x, slope: np.where(x >= 0, x, slope * x),
    Operator.ELU: lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    Operator.GELU: lambda x: np.where(x == -np.inf, 0, x * _erfc(-x / math.sqrt(2)) / 2),
    Operator.FAST_GELU: lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    Operator.SILU: lambda x: x * _sigmoid(x),
    Operator.HARD_SWISH: lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def evaluate(formula: Formula, values: Mapping[str, npt.ArrayLike]) -> Array:
    """The values broadcast as usual. Constants are rounded to fp32, and nothing else is."""
    if missing := [name for name in formula.names if name not in values]:
        raise InputError(f"{formula} needs a value for {', '.join(missing)}.")

    def leaf(term: str | float) -> Array:
        return np.asarray(values[term] if isinstance(term, str) else np.float32(term), np.float64)

    def call(operation: Operator, operands: Sequence[Array]) -> Array:
        return np.asarray(_MEANINGS[operation](*operands), np.float64)

    with np.errstate(all="ignore"):
        return formula.fold(leaf, call)
