"""Timing two candidates against each other, in rounds that cancel what both have in common."""

import math
import random
import statistics
from collections.abc import Callable
from dataclasses import replace

from cktune.measure.messages import Contender, Setup
from cktune.measure.rotation import launches_per_sample
from cktune.measure.supervisor import LoadError, Supervisor
from cktune.measure.worker import WorkerLostError
from cktune.model.arch import Clocks
from cktune.model.problems import AnyProblem
from cktune.model.records import Status

OLD, NEW = 0, 1
_WARM_UP_SECONDS = 0.02


class CandidateFailedError(Exception):
    """One side was wrong, crashed or hung."""

    def __init__(self, side: int, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.side, self.status = side, status


class PairedTiming:
    """The constructor verifies both sides. It and every method may raise CandidateFailedError."""

    def __init__(
        self,
        supervisor: Supervisor,
        problem: AnyProblem,
        setup: Setup,
        old: Contender,
        new: Contender,
    ) -> None:
        self._supervisor = supervisor
        # Equal kernels still get an entry each, with a workspace and graphs of its own.
        self._sides = replace(old, id="old"), replace(new, id="new")
        self._shuffler = random.Random(0)
        self.samples_us: tuple[list[float], list[float]] = [], []
        self.clocks: Clocks | None = None
        pilots: list[float] = []

        def pilot(candidate: Contender) -> None:
            pilots.append(statistics.median(supervisor.screen(candidate, math.inf).times_us))

        for side in (OLD, NEW):
            self._run_alone(side, supervisor.verify)
            self._run_alone(side, pilot)
        # One count for both, so that what a sample costs beyond its launches is the same.
        self.launches = launches_per_sample(problem, setup.copies, max(pilots))
        self.round_seconds = 2 * self.launches * sum(pilots) / 1e6

    def rounds(self, count: int) -> list[float]:
        """Times `count` more rounds, and returns each one's ratio of new time to old.

        A round is ABBA or BAAB, so neither a steady drift nor going first favours a side.
        """
        warm_up = max(1, min(count, round(_WARM_UP_SECONDS / self.round_seconds)))
        leaders = [self._shuffler.choice((OLD, NEW)) for _ in range(warm_up + count)]
        order = [side for first in leaders for side in (first, 1 - first, 1 - first, first)]
        try:
            times = self._time(order)
        except WorkerLostError as loss:
            for side in (OLD, NEW):
                self._run_alone(side, lambda c: self._repeat(self._sides.index(c), len(order)))
            raise CandidateFailedError(
                NEW, loss.status, f"{loss}, beside the baseline's kernel"
            ) from None
        for side, samples in enumerate(self.samples_us):
            own = [time for s, time in zip(order, times, strict=True) if s == side][2 * warm_up :]
            samples += [math.sqrt(a * b) for a, b in zip(own[::2], own[1::2], strict=True)]
        return [new / old for old, new in zip(*self.samples_us, strict=True)][-count:]

    def finish(self) -> None:
        """Checks the results again, with whatever the timed launches left behind."""
        self._run_alone(NEW, self._supervisor.soak)
        self._run_alone(OLD, lambda candidate: self._supervisor.recheck(candidate, self.launches))

    def _time(self, order: list[int]) -> list[float]:
        schedule = [(self._sides[side], self.launches) for side in order]
        timings = self._supervisor.time(schedule, len(order) / 4 * self.round_seconds)
        self.clocks = timings.clocks
        return timings.times_us

    def _repeat(self, side: int, samples: int) -> None:
        self._time([side] * samples)

    def _run_alone(self, side: int, check: Callable[[Contender], str | None]) -> None:
        try:
            fault = check(self._sides[side])
        except (WorkerLostError, LoadError) as loss:
            raise CandidateFailedError(side, loss.status, str(loss)) from None
        if fault:
            raise CandidateFailedError(side, Status.WRONG, fault)
