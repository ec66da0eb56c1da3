"""Architectures, read from profiles/architectures, and the identity of a device."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from cktune.errors import unknown_name
from cktune.files import shipped
from cktune.model.types import Choice


class Backend(Choice):
    HIP = "hip"
    CUDA = "cuda"
    CPU = "cpu"


@dataclass(frozen=True)
class Architecture:
    name: str
    description: str
    backend: Backend
    compiler_flags: tuple[str, ...] = ()
    last_level_cache_bytes: int = 0
    """A floor under what a device reports, since some report only an inner cache."""
    wave_size: int = 1
    shared_bytes: int = 0
    flops_per_clock: Mapping[str, int] = field(default_factory=dict)
    """The dense matrix rate of one compute unit, by input type."""
    machines: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    vector_bytes: int = 0
    vector_registers: int = 0


@cache
def architectures() -> Mapping[str, Architecture]:
    found = {}
    for name, path in shipped("architectures").items():
        table = tomllib.loads(path.read_text(encoding="utf-8"))
        table |= {key: tuple(value) for key, value in table.items() if isinstance(value, list)}
        table["backend"] = Backend(table["backend"])
        found[name] = Architecture(name, **table)
    return found


def architecture(name: str) -> Architecture:
    try:
        return architectures()[name.lower()]
    except KeyError:
        raise unknown_name("architecture", name, architectures()) from None


@dataclass(frozen=True)
class DeviceModel:
    """What makes two devices alike. Results are shared between equal models only."""

    name: str
    arch: str
    compute_units: int

    def __str__(self) -> str:
        return f"{self.name} ({self.arch}, {self.compute_units} compute units)"


class Roofline(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def floor_us(self, flops: int, bytes_moved: int) -> float:
        return 1e6 * max(flops / self.flops_per_second, bytes_moved / self.bytes_per_second)
