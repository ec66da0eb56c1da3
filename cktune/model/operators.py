"""The elementwise operations that formulas and written kernels share."""

from enum import IntEnum

from cktune.model.types import Choice


class Operator(Choice):
    """An operator is spelt as in Python, and a function by its name."""

    ADD = "+"
    SUBTRACT = "-"
    MULTIPLY = "*"
    DIVIDE = "/"
    QUOTIENT = "//"
    REMAINDER = "%"
    NEGATE = "negate"
    LESS = "<"
    LESS_EQUAL = "<="
    GREATER = ">"
    GREATER_EQUAL = ">="
    EQUAL = "=="
    NOT_EQUAL = "!="
    AND = "&"
    OR = "|"
    XOR = "^"
    NOT = "~"
    SELECT = "select"
    MIN = "min"
    MAX = "max"
    CLAMP = "clamp"
    ABS = "abs"
    FLOOR = "floor"
    ROUND = "round"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    TANH = "tanh"
    ERF = "erf"
    SIGMOID = "sigmoid"
    RELU = "relu"
    LEAKY_RELU = "leaky_relu"
    ELU = "elu"
    GELU = "gelu"
    FAST_GELU = "fast_gelu"
    SILU = "silu"
    HARD_SWISH = "hard_swish"

    @property
    def arity(self) -> int:
        if self in ("select", "clamp"):
            return 3
        if self in ("min", "max", "leaky_relu", "elu"):
            return 2
        return 1 if self == "~" or self.isidentifier() else 2

    @property
    def precedence(self) -> "Precedence":
        return _PRECEDENCE.get(self, Precedence.ATOM)


class Precedence(IntEnum):
    """How tightly an operator binds. C and Python agree from COMPARISON up."""

    LOGIC = 1
    COMPARISON = 2
    SUM = 3
    PRODUCT = 4
    SIGN = 5
    ATOM = 6


_PRECEDENCE = {
    Operator(spelling): precedence
    for precedence, spellings in (
        (Precedence.LOGIC, "& | ^"),
        (Precedence.COMPARISON, "< <= > >= == !="),
        (Precedence.SUM, "+ -"),
        (Precedence.PRODUCT, "* / // %"),
        (Precedence.SIGN, "negate ~"),
    )
    for spelling in spellings.split()
}

FUNCTIONS = tuple(operation for operation in Operator if operation not in _PRECEDENCE)
