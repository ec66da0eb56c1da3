"""Tuning problems on one device: it measures what a search proposes, while the next compile."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cktune.dispatch.heuristic import Model
from cktune.errors import CompileError, DeviceError
from cktune.kernels.kernel import Kernel
from cktune.measure.compiler_pool import CompilerPool
from cktune.measure.messages import Candidate, Options
from cktune.measure.spacer import spacer_source
from cktune.measure.staged_timing import StagedTiming
from cktune.measure.supervisor import Supervisor
from cktune.model.arch import Backend
from cktune.model.problems import AnyProblem
from cktune.model.records import METHOD, Measurement, Record, SearchState, Status
from cktune.model.workload import NamedProblem
from cktune.providers.vendor import vendor_version
from cktune.runtime.device import Device
from cktune.tuning.bench import record_of
from cktune.tuning.compile_queue import CompileQueue
from cktune.tuning.planner import QUICK_KERNELS, Planner
from cktune.tuning.programs import candidate_of, environment_of
from cktune.tuning.search import Search
from cktune.tuning.space import SearchSpace
from cktune.tuning.timings import Timings
from cktune.verify.checks import checks_source

_CHECKPOINT_SECONDS = 10.0

CandidateOrResult = Candidate | Measurement
"""A kernel ready to run, or why it is not."""


class Upcoming(NamedTuple):
    """The problems of the next jobs, whose first kernels can compile ahead of them."""

    quick: tuple[AnyProblem, ...] = ()
    full: tuple[AnyProblem, ...] = ()


@dataclass(frozen=True)
class Job:
    """All that a tuner needs for one problem. It is plain data, so it can go to another machine."""

    item: NamedProblem
    seconds: float = math.inf
    previous: Record | None = None
    incumbent: str | None = None
    """The kernel that the ranking holds."""
    history: Timings = field(default_factory=dict)
    upcoming: Upcoming = field(default_factory=Upcoming)
    patience: int = 0
    """Zero leaves it to the search."""
    quick: bool = False
    """It is only to find a verified winner, among the first few kernels."""


class _JobState(NamedTuple):
    job: Job
    search: Search
    staged: StagedTiming
    screened: dict[str, CandidateOrResult]


class Tuner:
    def __init__(
        self,
        device: Device,
        sets: tuple[str, ...],
        model: Model,
        options: Options,
        pool: CompilerPool | None = None,
        checkpoint: Callable[[Record], None] = lambda _: None,
    ) -> None:
        """One machine's tuners share a pool. `checkpoint` is given a long search's state."""
        self._checkpoint, self._vendor = (
            checkpoint,
            vendor_version(device) if options.vendor else "",
        )
        self.label, self._device, self._options = device.spec, device, options
        self.hardware = frozenset({device.spec})
        self._space = SearchSpace(sets, device.model, model)
        self._supervisor = Supervisor(device, options)
        self._compile_queue = CompileQueue(
            pool or CompilerPool(), overlaps=device.backend is not Backend.CPU
        )
        self._planner = Planner(self._space, model)
        self._openings: dict[AnyProblem, list[str]] = {}

    def start(self, problems: Sequence[AnyProblem], upcoming: Upcoming) -> None:
        """Starts the worker, and refuses a problem that would not fit in the device's memory.

        The worker takes seconds to load the vendor library, so the compilers start meanwhile.
        """
        if not problems:
            return
        helper = ThreadPoolExecutor(1)
        checked = helper.submit(self._supervisor.check_room, problems)
        helper.shutdown(wait=False)
        if self._compile_queue.overlaps:
            self._compile_queue.pool.submit(spacer_source(self._device.target))
        self._prefetch(upcoming, {})
        checked.result()

    def tune(self, job: Job) -> Record:
        """`job.previous` itself, where that search was finished and none of it is stale."""
        deadline, problem, previous = time.monotonic() + job.seconds, job.item.problem, job.previous
        state = SearchState(
            self._space.digest(problem.variant),
            self._vendor,
            self._options.timeout,
            patience=job.patience,
        )
        stored = previous.search if previous and previous.best else None
        stored = stored if stored and stored.space == state.space else None
        complete = bool(stored and stored.satisfies(job.patience))
        if stored and complete:
            state = state._replace(patience=stored.patience)
        fresh, stale = self._split_fresh_and_stale(previous, problem)
        if previous and stored and complete and not stale and self._vendor in ("", stored.vendor):
            return previous
        search = self._planner.search(problem, job.history)
        search.patience = job.patience or search.patience
        if job.quick:
            opening = self._planner.quick_opening(problem)
        else:
            opening = self._openings.pop(problem, []) or self._space.top_predictions(problem)
        wanted = job.incumbent, *stale, *(() if complete else opening)
        firsts = [name for name in wanted if name and name not in fresh]
        kernels = [k for k in self._kernels(dict.fromkeys(firsts)) if k.supports(problem)]
        if not (kernels or fresh or self._planner.has_candidates(problem)):
            return record_of(job.item, environment_of(self._device), self._space.refusals(problem))
        self._compile_queue.request(kernels, problem)
        search.reserve(kernel.id for kernel in kernels)
        staged = self._open(problem)
        job_state = _JobState(
            job, search, staged, {name: candidate for name, (_, candidate) in fresh.items()}
        )
        for measurement, _ in reversed(fresh.values()):
            search.tell(measurement.kernel, staged.recall(measurement))
        search.stalled = stored.stalled if stored else 0

        def record(partial: bool) -> Record:
            # Stale kernels that were not reached drop out, so the search must look again.
            stalled = 0 if partial and stale else search.stalled
            made = record_of(job.item, environment_of(self._device), staged.measurements, staged)
            return replace(made, search=state._replace(partial=partial, stalled=stalled))

        only_first = complete or job.quick
        finished = self._explore(
            job_state, deadline, only_first, lambda: self._checkpoint(record(True))
        )
        if job.quick and not self._is_exhausted(search, problem):
            finished, deadline = False, time.monotonic()  # It gets the smallest final.
        self._decide(job_state, deadline - time.monotonic())
        return record(partial=not finished)

    def close(self) -> None:
        """Safe while another thread tunes, whose job then fails."""
        self._supervisor.abandon()
        self._compile_queue.pool.close()

    def _kernels(self, names: Iterable[str]) -> list[Kernel]:
        return list(filter(None, map(self._space.kernel, names)))

    def _split_fresh_and_stale(
        self, previous: Record | None, problem: AnyProblem
    ) -> tuple[dict[str, tuple[Measurement, CandidateOrResult]], list[str]]:
        """The measurements that still hold, and the kernels whose code, plan or driver is new."""
        if previous is None:
            return {}, []
        measured = {
            m.kernel: m for m in previous.measurements if m.status is not Status.UNSUPPORTED
        }
        if (previous.environment.driver, previous.method) != (self._device.driver, METHOD):
            return {}, list(measured)
        fresh = {}
        other_timeout = not previous.search or previous.search.timeout != self._options.timeout
        kernels = [kernel for kernel in self._kernels(measured) if kernel.supports(problem)]
        codes = {
            kernel: self._compile_queue.pool.submit(kernel.source(problem)) for kernel in kernels
        }
        for kernel, code in codes.items():
            candidate = candidate_of(kernel, code.result(), problem)
            stored = measured[kernel.id]
            retried = other_timeout if stored.status is Status.TIMEOUT else stored.excused
            if candidate.digest == stored.digest and not retried:
                fresh[kernel.id] = stored, candidate
        return fresh, [name for name in measured if name not in fresh]

    def _open(self, problem: AnyProblem) -> StagedTiming:
        checks = self._compile_queue.pool.submit(checks_source(problem, self._device.target))
        self._supervisor.check_room([problem])
        if isinstance(error := checks.result(), CompileError):
            raise DeviceError(f"The reference does not compile: {error}. Run `cktune doctor`.")
        if not self._compile_queue.overlaps:
            self._compile_queue.settle()
        return StagedTiming(self._supervisor, problem, self._supervisor.load(problem))

    def _prefetch(self, upcoming: Upcoming, history: Timings) -> None:
        """Chooses and compiles their first kernels early, so that a GPU need not wait for them."""
        if not self._compile_queue.overlaps:
            return
        for problem in (*upcoming.quick, *upcoming.full):
            self._compile_queue.pool.submit(checks_source(problem, self._device.target))
        for problem in upcoming.quick:
            self._compile_queue.prefetch(
                self._kernels(self._planner.quick_opening(problem)), problem
            )
        for problem in upcoming.full:
            if problem not in self._openings:
                names = self._planner.opening(problem, history, self._compile_queue.compiled)
                self._compile_queue.prefetch(self._kernels(names), problem)
                self._openings[problem] = names

    def _is_exhausted(self, search: Search, problem: AnyProblem) -> bool:
        """Whether a search has nothing left to try, as with a small kernel set."""
        if self._planner.has_candidates(problem, beyond=search.tried):
            return False
        self._planner.widen(search)
        return search.finished

    def _explore(
        self, state: _JobState, deadline: float, only_first: bool, save: Callable[[], None]
    ) -> bool:
        """Screens kernels, and returns whether it got to the end before the deadline.

        With `only_first` the end is that of the kernels already requested, if one of them works.
        """
        (job, search, staged, screened), queue = state, self._compile_queue
        problem, saved = job.item.problem, time.monotonic()

        def seconds_left() -> float:
            """No deadline ends it before the incumbent has run, or before a few have been tried."""
            if job.incumbent in queue or not (search.leaders(1) or len(screened) >= QUICK_KERNELS):
                return math.inf
            return deadline - time.monotonic() - staged.seconds_to_decide()

        def wants_more() -> bool:
            if search.patience_left <= 0 or (only_first and (queue or search.leaders(1))):
                return False
            # This is slow, and most searches end with their opening, so it is left until here.
            self._planner.widen(search)
            return not search.finished

        while (queue or wants_more()) and seconds_left() > 0:
            # What is on its way may be enough to end the search.
            wanted = min(queue.width, search.patience_left) - len(queue)
            if wanted > 0 and len(queue) <= queue.width // 2 and wants_more():
                queue.request(self._kernels(search.propose(wanted, queue.compiled)), problem)
            for kernel, code in queue.take(max(seconds_left(), 0)):
                candidate = screened[kernel.id] = candidate_of(kernel, code, problem)
                search.tell(kernel.id, staged.screen(candidate))
                if time.monotonic() - saved > _CHECKPOINT_SECONDS:
                    save()
                    saved = time.monotonic()
                if seconds_left() <= 0:
                    break
        finished = not (queue or wants_more())
        queue.drop()
        return finished

    def _decide(self, state: _JobState, seconds: float) -> None:
        """The host only waits during a final, so the next problems are planned beside it."""
        job = state.job
        candidates = [each for each in state.screened.values() if isinstance(each, Candidate)]
        planning: list[Future[None]] = []
        with ThreadPoolExecutor(1) as helper:

            def plan_ahead() -> None:
                planning.append(helper.submit(self._prefetch, job.upcoming, job.history))

            state.staged.decide(candidates, seconds, job.incumbent, before_final=plan_ahead)
        for planned in planning:
            planned.result()
