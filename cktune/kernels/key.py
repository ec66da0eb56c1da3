"""The key of a kernel: what it computes, how, and on which architecture; and its id."""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self

from cktune.errors import InputError, unknown_name
from cktune.model.operation_registry import default_op_for, operation_named
from cktune.model.problem_base import Variant
from cktune.model.types import Choice, DataType, Direction, Layout

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # Python 3.11's takes no default.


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
    op: str
    split_k: int = 1
    direction: Direction = Direction.NONE

    @property
    def product_layout(self) -> Layout:
        """How the operands of the matrix product lie. A convolution's follow from its direction."""
        return IMPLICIT_LAYOUTS.get(self.direction, self.layout)


IMPLICIT_LAYOUTS = {
    Direction.FORWARD: Layout.RCR,
    Direction.BACKWARD_DATA: Layout.RRR,
    Direction.BACKWARD_WEIGHT: Layout.CRR,
}


@dataclass(frozen=True, kw_only=True)
class KernelAlgorithm:
    """How it computes it: the choices that every kernel has.

    A family's own record adds the fields that it reads. Each needs a default, which ids omit, so a
    new field must default to the old behaviour. Ids spell the others in the record's order.
    """

    tile: Shape
    wave: Shape = UNIT
    warp: Shape = UNIT
    pipeline: str


if TYPE_CHECKING:
    _Algorithm = TypeVar(
        "_Algorithm", bound=KernelAlgorithm, default=KernelAlgorithm, covariant=True
    )
else:
    _Algorithm = typing.TypeVar("_Algorithm")

# CK's identifier, in order. Every id starts with it, whichever fields its family has.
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
_SIGNATURE_SUFFIXES = "split_k", "direction", "op", "b_dtype", "out_dtype", "acc_dtype"
_PREFIXES = {
    "direction": "conv-",
    "op": "op-",
    "b_dtype": "b-",
    "out_dtype": "out-",
    "acc_dtype": "acc-",
    "dependent_launch": "pdl-",
}
"""What a field's suffix starts with, where that is not its name without underscores."""
_SIGNATURE_FIELDS = tuple(field.name for field in dataclasses.fields(KernelSignature))
_PARSERS: Mapping[Any, Callable[[str], Any]] = {
    Shape: Shape.parse,
    bool: {"True": True, "False": False, "": True}.__getitem__,
}


class _Record(NamedTuple):
    """A family's algorithm record, as one of its pipelines selects it."""

    family: str
    pipeline: str
    kind: type[KernelAlgorithm]
    names: tuple[str, ...]
    lacking: tuple[str, ...]
    """The fields that only other families have."""


class KeyFields(NamedTuple):
    """The fields of all families together. A name means the same in each family that has it."""

    readers: dict[str, Any]
    """Each field's type, or a function that reads a name."""
    defaults: dict[str, Any]
    records: dict[str, _Record]
    """By pipeline."""


@cache
def key_fields() -> KeyFields:
    """`register_family` clears this cache."""
    from cktune.kernels.families import families  # The families import this module.

    readers: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    kinds: list[Any] = [KernelSignature, *(family.algorithm for family in families())]
    for kind in dict.fromkeys(kinds):
        types = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            readers[field.name] = types[field.name]
            if field.default is not dataclasses.MISSING:
                defaults[field.name] = field.default
    records = {}
    for family in families():
        names = tuple(field.name for field in dataclasses.fields(family.algorithm))
        lacking = tuple(name for name in defaults if name not in names + _SIGNATURE_FIELDS)
        for pipeline in family.pipelines:
            records[pipeline] = _Record(family.name, pipeline, family.algorithm, names, lacking)
    readers["pipeline"] = lambda name: _record_for(name).pipeline
    readers["op"] = lambda name: operation_named(name).name
    return KeyFields(readers, defaults, records)


def _record_for(pipeline: object) -> _Record:
    records = key_fields().records
    if (record := records.get(str(pipeline).strip().lower())) is None:
        raise unknown_name("pipeline", pipeline, records)
    return record


@cache
def _type_defaults(dtype: DataType) -> dict[str, DataType]:
    return {"b_dtype": dtype, "out_dtype": dtype.default_output, "acc_dtype": dtype.accumulator}


def default_fields(dtype: DataType) -> dict[str, Any]:
    """The value of every optional field but `op`, for a kernel whose A has this type."""
    return key_fields().defaults | _type_defaults(dtype)


@dataclass(frozen=True)
class KernelKey(Generic[_Algorithm]):
    signature: KernelSignature
    algorithm: _Algorithm
    arch: str
    known_legal = False
    """Set on a key that a pattern expanded to, which spares thousands a second check."""

    @staticmethod
    def from_fields(fields: Mapping[str, Any], arch: str) -> "KernelKey[Any]":
        """The pipeline chooses the family. A field that it lacks must be at its default."""
        defaults, record = default_fields(fields["dtype"]), _record_for(fields["pipeline"])
        values = {**defaults, **fields, "pipeline": record.pipeline}
        for name in record.lacking:
            if values[name] != defaults[name]:
                raise InputError(f"{record.family} kernels have only {name} {defaults[name]}")
        values.setdefault("op", default_op_for(values["layout"]))
        signature = KernelSignature(*[values[name] for name in _SIGNATURE_FIELDS])
        algorithm = record.kind(**{name: values[name] for name in record.names})
        return KernelKey(signature, algorithm, arch)

    @property
    def fields(self) -> dict[str, Any]:
        """Every field by name. Those that its family lacks are at their defaults."""
        own = vars(self.signature) | vars(self.algorithm)
        return {**own, **key_fields().defaults, **own}  # Its own come first, in their order.

    @property
    def variant(self) -> Variant:
        return Variant(*(vars(self.signature)[name] for name in Variant._fields))

    def replace(self, **changes: Any) -> "KernelKey[Any]":
        return self.from_fields(self.fields | changes, self.arch)

    @cached_property
    def id(self) -> str:
        """CK's identifier, then a suffix for each other field that is not at its default."""
        fields = self.fields
        return "_".join([*(str(fields[name]) for name in _STEM), *self.suffixes])

    @property
    def ck_identifier(self) -> str:
        """What CK's dispatcher calls it. That does not say the types of B and C."""
        return self.replace(**_type_defaults(self.signature.dtype)).id

    @property
    def suffixes(self) -> list[str]:
        fields, defaults = self.fields, default_fields(self.signature.dtype)
        defaults["op"] = default_op_for(self.signature.layout)
        names = *_SIGNATURE_SUFFIXES, *(name for name in vars(self.algorithm) if name not in _STEM)
        return [_suffix(name, fields[name]) for name in names if fields[name] != defaults[name]]

    @classmethod
    def parse(cls, identifier: str, arch: str) -> "KernelKey":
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


def _prefix(name: str) -> str:
    return _PREFIXES.get(name) or name.replace("_", "")


def _suffix(name: str, value: Any) -> str:
    """A switch that is on shows as its prefix alone."""
    return _prefix(name) if value is True else f"{_prefix(name)}{value}".replace("_", "-")


def _read_suffix(part: str) -> tuple[str, str]:
    names = (name for name in key_fields().readers if name not in _STEM)
    if matching := [name for name in names if part.startswith(_prefix(name))]:
        name = max(matching, key=lambda name: len(_prefix(name)))
        return name, part.removeprefix(_prefix(name))
    raise InputError(f"the suffix {part!r} is unknown")


def read_field(name: str, text: str) -> Any:
    kind = key_fields().readers[name]
    try:
        return _PARSERS.get(kind, kind)(text)
    except (KeyError, ValueError):
        raise InputError(f"its {name} cannot be {text!r}") from None
