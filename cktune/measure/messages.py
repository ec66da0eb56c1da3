"""What passes between a run and its worker. It is plain data: the worker knows no kernel family."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from cktune.model.arch import Roofline
from cktune.model.plan import LaunchPlan
from cktune.model.records import Clocks
from cktune.model.source import CodeObject
from cktune.model.workload import Conditions


@dataclass(frozen=True)
class Options:
    timed: bool = True
    vendor: bool = True
    timeout: float | None = None
    conditions: Conditions = field(default_factory=Conditions)


@dataclass(frozen=True)
class Candidate:
    id: str
    program: tuple[CodeObject, LaunchPlan] | None = None
    """None for the vendor library."""
    foreign: bool = False
    """Not cktune's own code, so all test data is checked for damage after it has run."""

    @cached_property
    def digest(self) -> str | None:
        if self.program is None:
            return None
        code, plan = self.program
        return hashlib.sha256(json.dumps([code.digest, plan.to_json()]).encode()).hexdigest()[:16]


class Setup(NamedTuple):
    copies: int
    rotation_bytes: int
    roofline: Roofline | None
    vendor: str | None
    vendor_is_exact: bool
    vendor_alternatives: int = 0


class Timings(NamedTuple):
    times_us: list[float]
    launches: list[int]
    clocks: Clocks | None
