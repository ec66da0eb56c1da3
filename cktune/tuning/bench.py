"""A whole run: compile the candidates, then verify and time them, problem by problem."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Protocol

from cktune.errors import CompileError, DeviceError
from cktune.kernels.kernel import Kernel
from cktune.measure.compiling import Compiled, compile_all
from cktune.measure.contest import Contest
from cktune.measure.messages import Candidate
from cktune.measure.supervisor import Supervisor
from cktune.measure.timing import METHOD
from cktune.model.problem import Problem
from cktune.model.records import Environment, Measurement, Record, Status
from cktune.model.source import Source
from cktune.model.workload import NamedProblem
from cktune.runtime.compilers import compiler_for
from cktune.runtime.device import Device
from cktune.tuning.candidates import Field
from cktune.verify.checks import checks_source
from cktune.version import __version__


class Progress(Protocol):
    def compiling(self, done: int, total: int) -> None: ...

    def measuring(self, name: str, done: int, total: int) -> None: ...


@dataclass(frozen=True)
class Options:
    timed: bool = True
    vendor: bool = True
    timeout: float | None = None


class Run:
    def __init__(
        self,
        device: Device,
        workload: Sequence[NamedProblem],
        field: Field,
        options: Options,
        progress: Progress,
    ) -> None:
        self._device, self._workload, self._options, self._progress = (
            device,
            workload,
            options,
            progress,
        )
        self._compiler = compiler_for(device.target).version
        self._fields = {
            item.problem: list({k.id: k for k in field(item.problem)}.values()) for item in workload
        }
        self._runnable = {
            p: [k for k in kernels if k.supports(p)] for p, kernels in self._fields.items()
        }
        self._done, self._total = 0, sum(map(len, self._runnable.values()))

    def records(self) -> Generator[Record, None, None]:
        """Each as soon as it is finished, so that the caller can save it before the next begins."""
        options, served = self._options, [p for p, kernels in self._runnable.items() if kernels]
        with closing(
            Supervisor(self._device, options.timed, options.vendor, options.timeout)
        ) as supervisor:
            supervisor.check_room(served)
            self._compile(served)
            for item in self._workload:
                yield self._measure(supervisor, item)

    def _compile(self, problems: Sequence[Problem]) -> None:
        kernels = {kernel.id: kernel for problem in problems for kernel in self._runnable[problem]}
        self._sources: dict[str, Source] = {
            name: kernel.source().retargeted(self._device.target)
            for name, kernel in kernels.items()
        }
        checks = [checks_source(problem, self._device.target) for problem in problems]
        self._compiled: Compiled = compile_all(
            [*checks, *self._sources.values()], self._progress.compiling
        )
        for source in checks:
            if isinstance(error := self._compiled[source], CompileError):
                raise DeviceError(
                    f"{self._compiler} cannot compile the reference: {error}. "
                    "`cktune doctor` says what is needed."
                )

    def _candidate(self, kernel: Kernel, problem: Problem) -> Candidate | Measurement:
        if reason := kernel.why_not(problem):
            return Measurement(kernel.id, Status.UNSUPPORTED, reason)
        code = self._compiled[self._sources[kernel.id]]
        if isinstance(code, CompileError):
            self._done += 1
            return Measurement(kernel.id, Status.COMPILE_ERROR, str(code))
        return Candidate(kernel.id, (code, kernel.plan(problem)))

    def _measure(self, supervisor: Supervisor, item: NamedProblem) -> Record:
        def step() -> None:
            self._done += 1
            self._progress.measuring(item.name, self._done, self._total)

        problem, timed = item.problem, self._options.timed
        entries = [self._candidate(kernel, problem) for kernel in self._fields[problem]]
        candidates = [entry for entry in entries if isinstance(entry, Candidate)]
        absent = [entry for entry in entries if isinstance(entry, Measurement)]
        if not candidates:
            return self._record(item, absent, None)
        self._progress.measuring(item.name, self._done, self._total)
        setup = supervisor.load(problem)
        contest = Contest(supervisor, problem, setup, step)
        (contest.race if timed else contest.verify)(candidates)
        return replace(
            self._record(item, contest.measurements + absent, setup.vendor),
            vendor=tuple(contest.vendor),
            vendor_is_exact=setup.vendor_is_exact,
            method=METHOD if timed else None,
            rotation_bytes=setup.rotation_bytes if timed else 0,
            clocks=contest.clocks,
            roofline=setup.roofline,
        )

    def _record(
        self, item: NamedProblem, measurements: list[Measurement], vendor: str | None
    ) -> Record:
        return Record(
            item.name,
            item.count,
            item.problem,
            Environment(
                self._device.model, self._device.driver, self._compiler, vendor, __version__
            ),
            datetime.now(UTC).isoformat(timespec="seconds"),
            tuple(sorted(measurements, key=Measurement.sort_key)),
        )
