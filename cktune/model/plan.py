"""Launch plans: all that a device needs to run compiled code on a problem, as plain data."""

from dataclasses import dataclass
from enum import IntEnum


class Slot(IntEnum):
    """The position of each buffer in the addresses that a GEMM's plan is run with."""

    A = 0
    B = 1
    C = 2
    WORKSPACE = 3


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


Argument = Scalar | Pointer | TensorMap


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


@dataclass(frozen=True)
class LaunchPlan:
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    alignment: int = 1
    """What every operand's address must be a multiple of, beyond its element size."""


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
