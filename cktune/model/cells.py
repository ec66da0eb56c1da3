"""A row's cells: numbers, switches and types, as tools and spreadsheets spell them."""

import math
import re
from functools import lru_cache

from cktune.errors import InputError
from cktune.model.types import DataType

BLOCK_SCALED = "the only block-scaled 4-bit or MX type is mxfp4, for weights with 16-bit inputs."
FOUR_BIT = "the only 4-bit integers are int4 weights with a stated group_size."
GROUPED = (
    "grouped (mixture-of-experts) GEMMs are not read from this log. "
    "Write one as grouped,m=M,n=N,k=K,groups=G."
)

_SWITCHES = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y", "on"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "off", "none"), False),
}
# Besides those that `DataType` knows. Without `_ocp` or `_fnuz`, the encoding is not stated.
_SPELLINGS = {
    "fp16": "h 16f fp16_r",
    "bf16": "16bf bfp16 bhalf",
    "fp32": "s 32f single fp32_r",
    "tf32": "tf32 xf32 xf32_r",
    "int8": "8i",
    "int32": "32i",
    "fp8": "f8 f8_r e4m3",
    "bf8": "bf8_r e5m2",
    "fp8_ocp": "fp8_ocp float8_e4m3fn 8f_e4m3",
    "bf8_ocp": "bf8_ocp float8_e5m2 8f_e5m2",
    "fp8_fnuz": "fp8_fnuz f8_fnuz_r float8_e4m3fnuz 8f_e4m3_fnuz",
    "bf8_fnuz": "bf8_fnuz bf8_fnuz_r float8_e5m2fnuz 8f_e5m2_fnuz",
}
_TYPES = {spelling: name for name, each in _SPELLINGS.items() for spelling in each.split()}
_UNSUPPORTED_TYPES = {
    r"[cz]|c_\d+.*|.*_c|.*complex.*": "complex types are not supported.",
    r"d|f64(_r)?|64f|fp64|float64|double": "fp64 is not supported.",
    r"(mx|nv)\w+|(b?f|fp|float)[46](_\w+|x2)?|[46]f_\w+": BLOCK_SCALED,
    r"(pk_)?(u?int|i)4(_t|_r)?": FOUR_BIT,
}


class UnsupportedError(InputError):
    """A sound line, about something that cktune does not model."""


@lru_cache(4096)
def whole(name: str, text: str) -> int:
    # 4.096, 4,096 and 4.000 are thousands to some spreadsheets and fractions to others, and 096
    # is what is left of one when the comma also divides the cells.
    if re.fullmatch(r"[+-]?\d{1,3}[.,]\d{3}|0\d\d", text):
        raise InputError(f"{name} is {text!r}, which is ambiguous. Write no thousands separator.")
    if parts := re.fullmatch(r"(\d)(?:[.,](\d{1,18}))?[eE]\+?(\d\d?)", text):
        digits, places = parts[1] + (parts[2] or ""), int(parts[3]) + 1
        if len(digits) < places:
            raise InputError(f"{name} is {text!r}, which may have been rounded. Write every digit.")
        if not digits[places:].strip("0"):
            return int(digits[:places])
    if not (parts := re.fullmatch(r"([+-]?\d{1,18})([.,]0*)?", text)):
        raise InputError(f"{name} is {text!r}. Write a whole number, without separators.")
    return int(parts[1])


@lru_cache(256)
def real(name: str, text: str) -> float:
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise InputError(f"{name} is {text!r}, which is ambiguous. Write a point, or no comma.")
    try:
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise InputError(f"{name} is {text!r}, and must be a finite number.")


def duration(text: str, microseconds: float = 1) -> float | None:
    """Converts a time to µs, where `microseconds` is the length of its unit.

    Tuners mark a failure with -1, inf or an empty cell.
    """
    try:
        time = round(real("the time", text) * microseconds, 6)
    except InputError:
        return None
    return time if 0 < time < math.inf else None


@lru_cache(256)
def data_type(text: str) -> str:
    name = re.sub(r"^(torch\.|np\.|numpy\.|(cuda_|hip_)?r_)", "", text.lower())
    if name in (DataType.INT4, DataType.MXFP4):
        return name
    for spellings, reason in _UNSUPPORTED_TYPES.items():
        if re.fullmatch(spellings, name):
            raise UnsupportedError(reason)
    return _TYPES.get(name) or DataType(name).value


class Fields(dict[str, str]):
    """A line's values by lower-case name, whether they were flags, cells or keys."""

    def whole(self, name: str, default: int | None = None) -> int:
        if (number := self.optional(name)) is not None:
            return number
        if default is None:
            raise InputError(f"{name} is empty.")
        return default

    def optional(self, name: str) -> int | None:
        return whole(name, self[name]) if name in self else None

    def count(self, name: str) -> int:
        if (count := self.whole(name, 1)) < 1:
            raise InputError(f"{name} is {count}, but must be at least 1.")
        return count

    def real(self, name: str, default: float) -> float:
        return real(name, self[name]) if name in self else default

    def switch(self, name: str) -> bool:
        if (state := _SWITCHES.get(self.get(name, "false").lower())) is None:
            raise InputError(f"{name} is {self[name]!r}. Write true or false.")
        return state

    def type(self, *names: str) -> str | None:
        """From the first of these that is there."""
        return next((data_type(self[name]) for name in names if name in self), None)

    def word(self, name: str, default: str) -> str:
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,30}", word := self.get(name, default).lower()):
            raise InputError(f"{name} is {self[name]!r}, which is not a name.")
        return word

    def text(self, name: str) -> str | None:
        """Less the apostrophe that keeps a spreadsheet from running it."""
        return re.sub(r"^'(?=[=+@-])", "", self.get(name, "")) or None

    def sizes(self, name: str, default: str = "", axes: int = 1) -> tuple[int, ...]:
        """Such as `3x3`. One number serves every axis."""
        sides = self.get(name, default).lower().split("x")
        return tuple(whole(name, side.strip()) for side in sides) * (axes if len(sides) < 2 else 1)
