"""Launch plans: all that a device needs to run compiled code on a problem, as plain data."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self


class Slot(IntEnum):
    """Places among the addresses that a plan is run with.

    The workspace's is the same for every operation, and the others are a GEMM's. Each operand's
    `OperandSpec` gives its own.
    """

    A = 0
    B = 1
    C = 2
    WORKSPACE = 3
    A_SCALE = 4
    B_SCALE = 5


FULL_ALIGNMENT = 256
"""What allocators give, and the most that a plan may ask for."""

Alignments = tuple[int, ...]
"""For each slot, the largest power of two up to FULL_ALIGNMENT that divides its address.

Only vectorised operands count. There are at least three, and slots past the end are aligned.
"""
ALIGNED: Alignments = (FULL_ALIGNMENT,) * 3


def slot_alignments(addresses: Mapping[int, int]) -> Alignments:
    """From the address in each slot that counts."""
    slots = range(max(len(ALIGNED), max(addresses, default=0) + 1))
    return tuple(math.gcd(addresses.get(slot, 0), FULL_ALIGNMENT) for slot in slots)


@dataclass(frozen=True)
class Scalar:
    format: str
    """A `struct` format character."""
    value: float


@dataclass(frozen=True)
class Pointer:
    slot: int
    size: int = 0
    """The bytes that the kernel may touch, for the emulator to enforce."""
    offset: int = 0
    """Bytes from the slot's address."""


@dataclass(frozen=True)
class TensorMap:
    """The recipe of a TMA descriptor. Dimensions are listed innermost first."""

    slot: int
    element_bytes: int
    sizes: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    """One for each dimension but the innermost."""
    box: tuple[int, ...]
    swizzle_bytes: int
    offset: int = 0
    """Bytes from the slot's address to the tensor."""
    tf32: bool = False
    """Loads round each fp32 element to tf32."""
    corners: tuple[tuple[int, ...], ...] = ()
    """For im2col: where the filter's first and last positions lie, from the first and last pixels.
    The box is then a number of channels by a number of pixels."""
    steps: tuple[int, ...] = ()
    """For im2col: the elements between positions, along every dimension."""


@dataclass(frozen=True)
class Group:
    """One argument that is a struct."""

    members: tuple[Scalar | Pointer, ...]


Argument = Scalar | Pointer | TensorMap | Group


@dataclass(frozen=True)
class Launch:
    entry: str
    blocks: int
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: int = 1
    blocks_per_unit: int = 0
    """Not zero for a persistent kernel, which strides over its work. The device then launches at
    most this many blocks for each compute unit, and no more than can be resident together."""
    dependent: bool = False
    """The kernel itself waits for its predecessor, so it may start before that one ends."""
    blocks_yz: tuple[int, int] = (1, 1)
    threads_yz: tuple[int, int] = (1, 1)
    """`blocks` and `threads` lie along x. cktune's own kernels use no other dimension."""

    @property
    def block_size(self) -> int:
        return self.threads * self.threads_yz[0] * self.threads_yz[1]


@dataclass(frozen=True)
class Repack:
    """A constant operand in the kernel's own layout. It is made once, and is never timed.

    The launches may read every constant operand, and write `size` bytes in the workspace's slot.
    The plan's own launches then find those bytes in `slot`.
    """

    slot: int
    format: str
    """Names the layout. Kernels that give one name to it share one copy of an operand."""
    size: int
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class LaunchPlan:
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    alignment: int = 1
    """What each vectorised operand's address must be a multiple of, beyond its element size."""
    repacks: tuple[Repack, ...] = ()

    def moved(self, places: Mapping[int, tuple[int, int]]) -> Self:
        """A copy whose launches use other slots. `places` has each new slot and byte offset."""

        def move(argument: Any) -> Any:
            if isinstance(argument, Group):
                return Group(tuple(map(move, argument.members)))
            if isinstance(argument, Scalar) or argument.slot not in places:
                return argument
            slot, offset = places[argument.slot]
            return replace(argument, slot=slot, offset=argument.offset + offset)

        launches = (replace(x, arguments=tuple(map(move, x.arguments))) for x in self.launches)
        return replace(self, launches=tuple(launches))

    def to_json(self) -> dict[str, Any]:
        """Defaults are left out, so a field added later changes no stored plan or digest."""
        document: dict[str, Any] = _written(self)
        return document

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(**_read(document))


_PARTS: Mapping[str, type] = {
    "launch": Launch,
    "scalar": Scalar,
    "pointer": Pointer,
    "tensor_map": TensorMap,
    "group": Group,
    "repack": Repack,
}
_KINDS = {part: name for name, part in _PARTS.items()}


def _written(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple):
        return list(map(_written, value))
    fields = [f.name for f in dataclasses.fields(value) if getattr(value, f.name) != f.default]
    kind = {"kind": _KINDS[type(value)]} if type(value) in _KINDS else {}
    return kind | {name: _written(getattr(value, name)) for name in fields}


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_read, value))
    if not isinstance(value, Mapping):
        return value
    fields = {name: _read(item) for name, item in value.items() if name != "kind"}
    return _PARTS[value["kind"]](**fields) if "kind" in value else fields


def uint32(value: int) -> Scalar:
    return Scalar("I", value)


def int32(value: int) -> Scalar:
    return Scalar("i", value)


def int64(value: int) -> Scalar:
    return Scalar("q", value)


def float32(value: float) -> Scalar:
    return Scalar("f", value)


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step
