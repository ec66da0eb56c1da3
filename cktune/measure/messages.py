"""What passes between a run and its worker. It is plain data: the worker knows no kernel family."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from cktune.model.arch import Roofline
from cktune.model.plan import LaunchPlan
from cktune.model.records import Clocks
from cktune.model.source import CodeObject


@dataclass(frozen=True)
class Candidate:
    id: str
    program: tuple[CodeObject, LaunchPlan] | None = None
    """None for the vendor library."""

    @property
    def digest(self) -> str | None:
        if self.program is None:
            return None
        code, plan = self.program
        return hashlib.sha256(f"{code.digest} {plan}".encode()).hexdigest()[:16]


class Setup(NamedTuple):
    copies: int
    rotation_bytes: int
    roofline: Roofline | None
    vendor: str | None
    vendor_is_exact: bool


class Timings(NamedTuple):
    times_us: list[float]
    launches: list[int]
    clocks: Clocks | None
