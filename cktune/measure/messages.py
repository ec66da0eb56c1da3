"""What passes between a run and its worker."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from cktune.kernels.candidate import Candidate
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Clocks, Roofline
from cktune.model.origin import OWN_KERNELS, Origin
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.model.source import CodeObject
from cktune.model.workload import Conditions
from cktune.providers.provider import Provider, Versions
from cktune.runtime.program import Program


@dataclass(frozen=True)
class Options:
    timed: bool = True
    providers: tuple[Provider, ...] = ()
    """Those that join the kernels of the run's sets."""
    timeout: float | None = None
    conditions: Conditions = field(default_factory=Conditions)
    providers_suffice: bool = False
    """Whether `providers` alone can serve a problem. If not, they run only beside other kernels."""
    times_copies: bool = False
    """Whether a time includes the dispatcher's copy of a library's result into C."""


@dataclass(frozen=True)
class Contender:
    """A candidate that has been built for one problem."""

    id: str
    program: Program
    origin: Origin = OWN_KERNELS
    accuracy: Accuracy = Accuracy.FULL
    stand_in: AnyProblem | None = None
    compile_seconds: float = 0.0

    @classmethod
    def of(
        cls,
        candidate: Candidate,
        problem: AnyProblem,
        alignments: Alignments,
        code: CodeObject | None = None,
    ) -> Self:
        stand_in = candidate.stand_in(problem)
        computed = stand_in or problem
        program = candidate.build(computed, alignments, code)
        accuracy, seconds = candidate.accuracy(computed), candidate.compile_seconds
        return cls(candidate.id, program, candidate.origin, accuracy, stand_in, seconds)

    @property
    def digest(self) -> str | None:
        return self.program.digest


class Setup(NamedTuple):
    copies: int
    rotation_bytes: int
    roofline: Roofline | None


class Listing(NamedTuple):
    """What an available provider offers for a problem, as the worker found it."""

    label: str
    versions: Versions
    contenders: list[Contender]


class Timings(NamedTuple):
    times_us: list[float]
    launches: list[int]
    clocks: Clocks | None
    copy_us: float = 0.0
    """From a screening: what copying a library's result into C would add to each launch."""
