"""Tuning problems on one device: it measures what a search proposes, while the next compile."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from cktune.dispatch.heuristic import Library, Model
from cktune.errors import CompileError, DeviceError
from cktune.kernels.kernel import Kernel
from cktune.measure.compiling import CompilerPool
from cktune.measure.contest import Contest
from cktune.measure.messages import Candidate, Options
from cktune.measure.supervisor import Supervisor
from cktune.model.arch import Backend
from cktune.model.problem import Problem
from cktune.model.records import METHOD, Measurement, Record, SearchState, Status
from cktune.model.workload import NamedProblem
from cktune.runtime.device import Device
from cktune.tuning.bench import record_of
from cktune.tuning.feed import Feed
from cktune.tuning.programs import candidate_of, environment_of
from cktune.tuning.search import Search, errors_of
from cktune.tuning.space import SearchSpace
from cktune.tuning.timings import Timings
from cktune.verify.checks import checks_source

_EXPLORED_LEADERS = 2

Entrant = Candidate | Measurement
"""A kernel ready to run, or why it is not."""


@dataclass(frozen=True)
class Job:
    """All that a tuner needs for one problem. It is plain data, so it can go to another machine."""

    item: NamedProblem
    seconds: float = math.inf
    previous: Record | None = None
    incumbent: str | None = None
    """The kernel that the ranking holds."""
    history: Timings = field(default_factory=dict)
    upcoming: Problem | None = None


class Tuner:
    def __init__(
        self,
        device: Device,
        sets: tuple[str, ...],
        model: Model,
        options: Options,
        pool: CompilerPool | None = None,
    ) -> None:
        """The tuners of one machine's GPUs share a pool."""
        self.label, self._device, self._model, self._options = device.spec, device, model, options
        self._space = SearchSpace(sets, device.model, model)
        self._supervisor = Supervisor(device, options)
        self._feed = Feed(pool or CompilerPool(), overlaps=device.backend is not Backend.CPU)
        self._errors: dict[Problem, Mapping[str, float]] = {}
        self._usable = lru_cache(8)(self._space.usable)

    def tune(self, job: Job) -> Record:
        """`job.previous` itself, where that search was finished and none of it is stale."""
        deadline, problem, previous = time.monotonic() + job.seconds, job.item.problem, job.previous
        state = SearchState(self._space.digest(problem.operation), self._options.vendor)
        stored = previous.search if previous and previous.best else None
        complete = bool(stored and stored._replace(stalled=0) == state)
        fresh, stale = self._sort_out(previous, problem)
        if previous and complete and not stale:
            return previous
        search = self._search(problem, job.history)
        favourites = [] if complete else self._space.favourites(problem)
        firsts = [n for n in (job.incumbent, *stale, *favourites) if n and n not in fresh]
        kernels = [k for k in self._kernels(dict.fromkeys(firsts)) if k.supports(problem)]
        if search.finished and not kernels and not fresh:
            return record_of(job.item, environment_of(self._device), self._space.refusals(problem))
        self._feed.request(kernels)
        search.reserve(kernel.id for kernel in kernels)
        contest = self._open(problem)
        entrants = {name: entrant for name, (_, entrant) in fresh.items()}
        for measurement, _ in reversed(fresh.values()):
            search.tell(measurement.kernel, contest.recall(measurement))
        search.stalled = stored.stalled if stored else 0
        finished = self._explore(problem, search, contest, entrants, deadline, complete)
        if job.upcoming and self._feed.overlaps:  # The compilers would idle through the final.
            ahead = self._search(job.upcoming, job.history)
            names = self._space.favourites(job.upcoming)
            for kernel in self._kernels(
                names + ahead.propose(self._feed.width, self._feed.compiled)
            ):
                self._feed.pool.submit(kernel.source())
        candidates = [entrant for entrant in entrants.values() if isinstance(entrant, Candidate)]
        contest.decide(candidates, deadline - time.monotonic(), defender=job.incumbent)
        record = record_of(job.item, environment_of(self._device), contest.measurements, contest)
        return replace(record, search=state._replace(partial=not finished, stalled=search.stalled))

    def close(self) -> None:
        """Safe while another thread tunes, whose job then fails."""
        self._supervisor.abandon()
        self._feed.pool.close()

    def _kernels(self, names: Iterable[str]) -> list[Kernel]:
        return list(filter(None, map(self._space.kernel, names)))

    def _sort_out(
        self, previous: Record | None, problem: Problem
    ) -> tuple[dict[str, tuple[Measurement, Entrant]], list[str]]:
        """The measurements that still hold, and the kernels whose code, plan or driver is new."""
        if previous is None:
            return {}, []
        measured = {
            m.kernel: m for m in previous.measurements if m.status is not Status.UNSUPPORTED
        }
        if (previous.environment.driver, previous.method) != (self._device.driver, METHOD):
            return {}, list(measured)
        fresh = {}
        codes = {k: self._feed.pool.submit(k.source()) for k in self._kernels(measured)}
        for kernel, code in codes.items():
            entrant = candidate_of(kernel, code.result(), problem)
            if entrant.digest == measured[kernel.id].digest:
                fresh[kernel.id] = measured[kernel.id], entrant
        return fresh, [name for name in measured if name not in fresh]

    def _search(self, problem: Problem, history: Timings) -> Search:
        for other in history.keys() - self._errors.keys():
            library = self._space.library(other.operation, self._kernels(history[other]))
            self._errors[other] = errors_of(self._model, other, library, history[other])
        search = Search(problem, self._model, {other: self._errors[other] for other in history})
        self._offer(search, problem, self._space.start(problem.operation))
        return search

    def _offer(self, search: Search, problem: Problem, library: Library) -> None:
        search.offer(library, self._usable(library, problem))

    def _open(self, problem: Problem) -> Contest:
        checks = self._feed.pool.submit(checks_source(problem, self._device.target))
        self._supervisor.check_room([problem])
        if isinstance(error := checks.result(), CompileError):
            raise DeviceError(f"The reference does not compile: {error}. Run `cktune doctor`.")
        if not self._feed.overlaps:
            self._feed.settle()
        return Contest(self._supervisor, problem, self._supervisor.load(problem))

    def _explore(
        self,
        problem: Problem,
        search: Search,
        contest: Contest,
        entrants: dict[str, Entrant],
        deadline: float,
        only_stale: bool,
    ) -> bool:
        """Whether the search reached its own end. No deadline stops it before a kernel is sound."""
        feed, explored = self._feed, set[str]()

        def seconds_left() -> float:
            if not search.leaders(1):
                return math.inf
            return deadline - time.monotonic() - contest.seconds_to_decide()

        def wants_more() -> bool:
            return not (search.finished or (only_stale and (feed or search.leaders(1))))

        while (feed or wants_more()) and (seconds := seconds_left()) > 0:
            if wants_more() and len(feed) <= feed.width // 2:
                feed.request(self._kernels(search.propose(feed.width - len(feed), feed.compiled)))
            for kernel, code in feed.take(seconds):
                entrant = entrants[kernel.id] = candidate_of(kernel, code, problem)
                search.tell(kernel.id, contest.screen(entrant))
                if seconds_left() <= 0:
                    break
            for name in [n for n in search.leaders(_EXPLORED_LEADERS) if n not in explored]:
                explored.add(name)
                self._offer(search, problem, self._space.around(problem.operation, name))
        finished = not (feed or wants_more())
        feed.drop()
        return finished
