"""The run's side of the worker: it replaces a lost one, and brings the new one up to date."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from cktune import host
from cktune.errors import DeviceError
from cktune.measure import worker_session
from cktune.measure.messages import Candidate, Options, Setup, Timings
from cktune.measure.worker import Worker, WorkerLostError
from cktune.model.arch import Backend
from cktune.model.problems import AnyProblem
from cktune.model.records import Status
from cktune.runtime.device import Device

_BASE_TIMEOUT_SECONDS = 30.0
# A kernel that does fewer operations a second than this is taken to have hung.
_SLOWEST_CPU_RATE, _SLOWEST_GPU_RATE = 1e8, 1e11
SOAK_LAUNCHES, SOAK_SECONDS = 200, 1.0


def _again_if_killed(call: Callable[[], Any]) -> Any:
    """A worker that was killed from outside says nothing about what it was running."""
    try:
        return call()
    except WorkerLostError as loss:
        if not loss.from_outside:
            raise
    return call()


class Supervisor:
    """Methods that run a candidate raise WorkerLostError when it crashes or hangs."""

    def __init__(self, device: Device, options: Options) -> None:
        self._device, self._options = device, options
        self._worker: Worker | None = None
        self._problem: AnyProblem | None = None
        self._added: set[str] = set()
        self._suspect = self._abandoned = False

    def _start(self) -> Worker:
        if self._abandoned:
            raise DeviceError("The run has ended.")
        if self._device.backend is not Backend.CPU:
            return Worker()
        # NumPy gets as many threads as our kernels do. That count is within the user's limits.
        return Worker(dict.fromkeys(host.BLAS_THREAD_LIMITS, str(self._device.model.compute_units)))

    def _call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        self._worker = self._worker or self._start()
        try:
            return self._worker.call(
                worker_session.serve, self._device.spec, method, *arguments, timeout=timeout
            )
        except WorkerLostError:
            self._worker = None
            raise

    def _call_trusted(self, method: str, *arguments: Any, timeout: float) -> Any:
        """No candidate runs in these calls, so a failure is the device's."""
        try:
            return _again_if_killed(lambda: self._call(method, *arguments, timeout=timeout))
        except WorkerLostError as error:
            raise DeviceError(
                f"{self._device.spec} is not working: {error}. Run `cktune doctor`."
            ) from None

    def check_room(self, problems: Sequence[AnyProblem]) -> None:
        self._call_trusted(
            "check_room", problems, self._options, timeout=10 * _BASE_TIMEOUT_SECONDS
        )

    def load(self, problem: AnyProblem) -> Setup:
        self._problem, self._added, self._suspect = problem, set(), False
        slowest = _SLOWEST_CPU_RATE if self._device.backend is Backend.CPU else _SLOWEST_GPU_RATE
        self._allowance = _BASE_TIMEOUT_SECONDS + problem.flops / slowest
        setup: Setup = self._call_trusted(
            "load", problem, self._options, timeout=10 * self._allowance
        )
        return setup

    def _run(
        self, candidates: Sequence[Candidate], method: str, *arguments: Any, seconds: float = 0
    ) -> Any:
        return _again_if_killed(lambda: self._run_once(candidates, method, arguments, seconds))

    def _run_once(
        self, candidates: Sequence[Candidate], method: str, arguments: Sequence[Any], seconds: float
    ) -> Any:
        if (self._worker is None or self._suspect) and self._problem:
            self.load(self._problem)
        # The vendor's first call may load hundreds of megabytes of its own kernels.
        limit = (
            self._options.timeout
            if all(c.program for c in candidates) or method == "time"
            else None
        )
        for candidate in candidates:
            if candidate.id not in self._added:
                self._call("add_candidate", candidate, timeout=self._allowance)
                self._added.add(candidate.id)
        return self._call(method, *arguments, timeout=(limit or self._allowance) + 20 * seconds)

    def verify(self, candidate: Candidate) -> str | None:
        return self._judge(candidate, "verify")

    def _judge(
        self, candidate: Candidate, method: str, *arguments: Any, seconds: float = 0
    ) -> str | None:
        """The next candidate must not inherit what a faulty one has damaged."""
        fault: str | None = self._run(
            [candidate], method, candidate.id, *arguments, seconds=seconds
        )
        if candidate.foreign and not fault:
            fault = self._call("check_test_data", timeout=self._allowance)
        self._suspect = bool(fault)
        if fault and candidate.foreign and self._device.backend is Backend.CPU:
            self.close()  # There the damage may be in the worker's own memory.
        return fault

    def screen(self, candidate: Candidate, hopeless_us: float) -> Timings:
        timings: Timings = self._run([candidate], "screen", candidate.id, hopeless_us)
        return timings

    def time(self, schedule: Sequence[tuple[Candidate, int]], expected_seconds: float) -> Timings:
        by_name = [(candidate.id, launches) for candidate, launches in schedule]
        timings: Timings = self._run(
            [c for c, _ in schedule], "time", by_name, seconds=expected_seconds
        )
        return timings

    def recheck(self, candidate: Candidate, launches: int) -> str | None:
        return self._judge(candidate, "recheck", launches)

    def soak(self, candidate: Candidate, seconds: float = SOAK_SECONDS) -> str | None:
        """Checks many launches in a row, for a fault that only some of them have."""
        return self._judge(candidate, "soak", SOAK_LAUNCHES, seconds, seconds=seconds / 10)

    def is_own_fault(self, loss: WorkerLostError) -> bool:
        """A kernel that only overran a short `--timeout` may be merely slow."""
        if loss.status is Status.TIMEOUT:
            return (self._options.timeout or self._allowance) >= self._allowance
        return not loss.from_outside

    def remove_candidate(self, candidate: Candidate) -> None:
        if self._worker and candidate.id in self._added:
            self._added.remove(candidate.id)
            with suppress(WorkerLostError):  # A new worker holds nothing, and is probed first.
                self._call("remove_candidate", candidate.id, timeout=self._allowance)

    def abandon(self) -> None:
        """Ends it for good. Safe from any thread: a call in progress then fails."""
        self._abandoned = True
        if worker := self._worker:
            worker.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
