"""What comes of a file of times that were measured elsewhere."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from cktune.errors import InputError
from cktune.model.workload import NamedProblem
from cktune.workloads.readings import Kind, Skip


class Timing(NamedTuple):
    line: int
    item: NamedProblem
    kernel: str
    time_us: float
    method: str
    device: str | None
    compute_units: int | None = None
    versions: Mapping[str, Mapping[str, str]] = MappingProxyType({})
    """The version lines of the libraries that were timed, by provider."""
    row: str | None = None
    """The file's own words for it, where an export must give those back."""


class Skipped(NamedTuple):
    line: int
    kind: Kind
    reason: str


@dataclass
class Reading:
    timings: list[Timing] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def skip(self, line: int, error: InputError) -> None:
        self.skipped.append(Skipped(line, *Skip.of(error)))


def positive_time(cell: str) -> float:
    number = cell.replace(",", ".")
    if (
        not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", number)
        or not 0 < float(number) < 1e12
    ):
        raise InputError(f"the time is {cell!r}, and must be a number above zero.")
    return float(number)
