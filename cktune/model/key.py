"""The key of a kernel: what it computes, how, and on which architecture; and its id."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from cktune.errors import InputError
from cktune.model.problem_base import Variant
from cktune.model.types import Choice, DataType, Direction, Layout, Op


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    @classmethod
    def parse(cls, text: str) -> Self:
        m, n, k = map(int, text.split("x"))
        return cls(m, n, k)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


UNIT = Shape(1, 1, 1)


class Pipeline(Choice):
    TMA = "tma"
    PINGPONG = "pingpong"
    PACKED = "packed"
    MEM = "mem"
    COMPV3 = "compv3"
    COMPV4 = "compv4"
    MULTISTAGE = "multistage"
    PATCH = "patch"
    ELEMENTWISE = "elementwise"
    USER = "user"


class Scheduler(Choice):
    AUTO = "auto"
    INTRAWAVE = "intrawave"
    INTERWAVE = "interwave"


class Epilogue(Choice):
    DEFAULT = "default"
    CSHUFFLE = "cshuffle"


class DependentLaunch(Choice):
    """Whether a kernel may start before its predecessor ends, and when it lets the next start."""

    OFF = "off"
    EARLY = "early"
    LATE = "late"


@dataclass(frozen=True)
class KernelSignature:
    """What a kernel computes."""

    dtype: DataType
    b_dtype: DataType
    out_dtype: DataType
    acc_dtype: DataType
    layout: Layout
    split_k: int = 1
    direction: Direction = Direction.NONE

    @property
    def op(self) -> Op:
        return self.layout.op

    @property
    def product_layout(self) -> Layout:
        """How the operands of the matrix product lie. A convolution's follow from its direction."""
        return IMPLICIT_LAYOUTS.get(self.direction, self.layout)


IMPLICIT_LAYOUTS = {
    Direction.FORWARD: Layout.RCR,
    Direction.BACKWARD_DATA: Layout.RRR,
    Direction.BACKWARD_WEIGHT: Layout.CRR,
}


@dataclass(frozen=True)
class KernelAlgorithm:
    """How it computes it. A new field must default to the old behaviour: ids omit defaults."""

    tile: Shape
    wave: Shape
    warp: Shape
    pipeline: Pipeline
    scheduler: Scheduler = Scheduler.AUTO
    epilogue: Epilogue = Epilogue.DEFAULT
    pad_m: bool = True
    pad_n: bool = True
    pad_k: bool = True
    persistent: bool = False
    swap: bool = False
    cluster: Shape = UNIT
    stages: int = 0
    dependent_launch: DependentLaunch = DependentLaunch.OFF
    prefetch: int = 0
    stream_k: bool = False
    placed: bool = False
    footprint: Shape = UNIT


_SIGNATURE_FIELDS = dataclasses.fields(KernelSignature)
_ALGORITHM_FIELDS = dataclasses.fields(KernelAlgorithm)
FIELD_TYPES: Mapping[str, Any] = {f.name: f.type for f in _SIGNATURE_FIELDS + _ALGORITHM_FIELDS}
_FIXED_DEFAULTS = {
    field.name: field.default
    for field in _SIGNATURE_FIELDS + _ALGORITHM_FIELDS
    if field.default is not dataclasses.MISSING
}

# CK's identifier, in order, then the prefix of each other field's suffix.
_STEM = (
    "dtype",
    "layout",
    "pipeline",
    "epilogue",
    "scheduler",
    "pad_m",
    "pad_n",
    "pad_k",
    "persistent",
    "tile",
    "wave",
    "warp",
)
_SUFFIXES = {
    "split_k": "splitk",
    "direction": "conv-",
    "b_dtype": "b-",
    "out_dtype": "out-",
    "acc_dtype": "acc-",
    "swap": "swap",
    "cluster": "cluster",
    "stages": "stages",
    "dependent_launch": "pdl-",
    "prefetch": "prefetch",
    "stream_k": "streamk",
    "placed": "placed",
    "footprint": "footprint",
}
_PARSERS: Mapping[Any, Callable[[str], Any]] = {
    Shape: Shape.parse,
    bool: {"True": True, "False": False, "": True}.__getitem__,
}


def default_fields(dtype: DataType) -> dict[str, Any]:
    """The value of every optional field, for a kernel whose A has this type."""
    types = {"b_dtype": dtype, "out_dtype": dtype.default_output, "acc_dtype": dtype.accumulator}
    return _FIXED_DEFAULTS | types


@dataclass(frozen=True)
class KernelKey:
    signature: KernelSignature
    algorithm: KernelAlgorithm
    arch: str

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], arch: str) -> Self:
        values = default_fields(fields["dtype"]) | dict(fields)
        signature = KernelSignature(*[values[field.name] for field in _SIGNATURE_FIELDS])
        algorithm = KernelAlgorithm(*[values[field.name] for field in _ALGORITHM_FIELDS])
        return cls(signature, algorithm, arch)

    @property
    def fields(self) -> dict[str, Any]:
        """The signature's and the algorithm's fields, by name."""
        return vars(self.signature) | vars(self.algorithm)

    @property
    def variant(self) -> Variant:
        return Variant(*(vars(self.signature)[name] for name in Variant._fields))

    def replace(self, **changes: Any) -> Self:
        return self.from_fields(self.fields | changes, self.arch)

    @cached_property
    def id(self) -> str:
        """CK's identifier, then a suffix for each other field that is not at its default."""
        fields = self.fields
        return "_".join([*(str(fields[name]) for name in _STEM), *self.suffixes])

    @property
    def suffixes(self) -> list[str]:
        fields, defaults = self.fields, default_fields(self.signature.dtype)
        return [
            prefix if fields[name] is True else f"{prefix}{fields[name]}".replace("_", "-")
            for name, prefix in _SUFFIXES.items()
            if fields[name] != defaults[name]
        ]

    @classmethod
    def parse(cls, identifier: str, arch: str) -> Self:
        """The key that an id stands for. An id is unique within an architecture."""
        parts = identifier.split("_")
        try:
            if len(parts) < len(_STEM):
                raise InputError("it has too few parts")
            texts = dict(zip(_STEM, parts, strict=False))
            texts.update(_read_suffix(part) for part in parts[len(_STEM) :])
            key = cls.from_fields({n: read_field(n, text) for n, text in texts.items()}, arch)
            if key.id != identifier:
                raise InputError(f"it is spelled {key.id}")
        except InputError as error:
            raise InputError(
                f"{identifier!r} is not a kernel id: {str(error).rstrip('.')}. "
                "`cktune list` prints ids."
            ) from None
        return key

    def __str__(self) -> str:
        return self.id


def _read_suffix(part: str) -> tuple[str, str]:
    for name, prefix in _SUFFIXES.items():
        if part.startswith(prefix):
            return name, part.removeprefix(prefix)
    raise InputError(f"the suffix {part!r} is unknown")


def read_field(name: str, text: str) -> Any:
    kind = FIELD_TYPES[name]
    try:
        return _PARSERS.get(kind, kind)(text)
    except (KeyError, ValueError):
        raise InputError(f"its {name} cannot be {text!r}") from None
