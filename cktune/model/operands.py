"""The named buffers of a problem: how each lies in memory, its role, and its test data."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from itertools import count
from typing import Any, Protocol

from cktune.model.matrix import Matrix
from cktune.model.plan import Pointer, Slot
from cktune.model.routing import Router, RoutingFill


class Role(Enum):
    INPUT = "input"
    OUTPUT = "output"
    IN_OUT = "in-out"
    """An output whose old values are read too."""
    CONSTANT = "constant"
    """An input that stays the same from call to call, such as a weight. A plan may repack it."""

    @property
    def is_written(self) -> bool:
        return self in (Role.OUTPUT, Role.IN_OUT)


@dataclass(frozen=True)
class RandomValues:
    """Test data that the device makes: small integers in one pass, and reals in the other."""

    largest: float = 1.0
    """The reals' largest magnitude."""


@dataclass(frozen=True)
class RandomBytes:
    """Test data that the device makes for uint8: from `least` to `most`, the same in each pass."""

    least: int
    most: int


class HostFill(Protocol):
    """Test data with a structure, for a dense operand. It is made on the host and uploaded."""

    def values(self, generator: Any, size: int) -> Any:
        """An array of `size` elements, drawn from a seeded NumPy generator."""


@dataclass(frozen=True)
class Repeated:
    value: float

    def values(self, generator: Any, size: int) -> Any:
        return [self.value] * size


@dataclass(frozen=True)
class Indices:
    """Each from 0 up to, but not including, `limit`."""

    limit: int

    def values(self, generator: Any, size: int) -> Any:
        return generator.integers(self.limit, size=size)


@dataclass(frozen=True)
class Offsets:
    """Where each of some groups ends, when they divide `total` items. A group may be empty."""

    total: int

    def values(self, generator: Any, size: int) -> Any:
        ends = generator.integers(self.total + 1, size=size)
        ends.sort()
        ends[-1] = self.total
        return ends


Fill = RandomValues | RandomBytes | HostFill | RoutingFill
_RANDOM_VALUES = RandomValues()


@dataclass(frozen=True)
class OperandSpec:
    name: str
    """Its keyword in `Dispatcher.call`."""
    slot: int
    """Its place among the addresses that a plan is run with."""
    tensor: Matrix
    role: Role = Role.INPUT
    _: KW_ONLY
    fill: Fill = _RANDOM_VALUES
    touched_elements: int | None = None
    """How many elements a launch uses, where that is not all of them."""
    routed_by: Router | None = None
    """Set where it has an equal part for each expert, and a launch uses those that get a row."""
    vectorised: bool = True
    """Whether kernels may access it in vectors, so that a plan's alignment applies to it."""
    broadcasts: bool = False
    """Whether it is broadcast against the result, as NumPy would broadcast it."""

    @property
    def touched_bytes(self) -> int:
        """What one launch uses of it, for rotation and the roofline. Padding is never used."""
        if router := self.routed_by:
            return self.tensor.payload_bytes // router.experts * router.touched_experts
        if self.touched_elements is None:
            return self.tensor.payload_bytes
        return self.tensor.bytes_of(self.touched_elements)

    @property
    def pointer(self) -> Pointer:
        """As an argument of a launch."""
        return Pointer(self.slot, self.tensor.span_bytes)


def operand_slots(first: int = 0) -> Iterator[int]:
    """The slots from `first` on, without the workspace's."""
    return (slot for slot in count(first) if slot != Slot.WORKSPACE)
