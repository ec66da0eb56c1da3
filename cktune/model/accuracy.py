"""The accuracy that a kernel declares. model/bounds.py turns it into an error bound."""

from collections.abc import Iterable
from enum import Flag, auto

from cktune.errors import InputError


class Accuracy(Flag):
    FULL = 0
    """Sums and formulas are computed in fp32 or int32, and rounded once to C's type."""
    ROUNDED_PARTIAL_SUMS = auto()
    """Split-K may store and add its partial sums in C's type."""
    STEPWISE_FORMULA = auto()
    """Each operation of a formula may round its result to C's type."""
    FAST_MATH = auto()
    """It may use the hardware's approximate tanh, and truncate where it could round."""
    TRANSFORMS = auto()
    """A convolution may use Winograd's algorithm or an FFT."""
    WEIGHT_ROUNDING = auto()
    """Quantised weights may be rounded twice, or scaled after the sum and so not at all."""

    def to_json(self) -> list[str]:
        return [str(member.name).lower() for member in self]

    @classmethod
    def from_json(cls, names: Iterable[str]) -> "Accuracy":
        accuracy = cls.FULL
        for name in map(str, names):
            if name.upper() not in cls.__members__:
                raise InputError(f"{name!r} is not an accuracy that this cktune knows.")
            accuracy |= cls[name.upper()]
        return accuracy
