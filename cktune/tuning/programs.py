"""From kernels to candidates: compiling them for a device, and pairing code with plans."""

from collections.abc import Iterable
from itertools import chain, starmap
from typing import Protocol

from cktune.compile.compilers import compiler_for
from cktune.errors import CompileError, DeviceError
from cktune.kernels.kernel import Kernel
from cktune.measure.compiler_pool import Compiled, CompilerLostError, Outcome, compile_all
from cktune.measure.messages import Candidate
from cktune.model.problems import AnyProblem
from cktune.model.records import Environment, Measurement, Status
from cktune.model.source import Source
from cktune.runtime.device import Device
from cktune.verify.checks import checks_source
from cktune.version import __version__


class Progress(Protocol):
    def compiling(self, done: int, total: int) -> None: ...

    def measuring(self, name: str, done: int, total: int) -> None: ...


class Programs:
    def __init__(self, device: Device, progress: Progress) -> None:
        self._device, self._progress = device, progress
        self._compiler = compiler_for(device.target).version
        self._compiled: Compiled = {}

    def compile(self, pairs: Iterable[tuple[Kernel, AnyProblem]]) -> None:
        """Each kernel for the problem that it is to run, and the checks that those need."""
        pairs = list(pairs)
        problems = dict.fromkeys(problem for _, problem in pairs)
        checks = [checks_source(problem, self._device.target) for problem in problems]
        sources = dict.fromkeys(chain(checks, starmap(self._source, pairs)))
        self._compiled |= compile_all(list(sources), self._progress.compiling)
        for source in checks:
            if isinstance(error := self._compiled[source], CompileError):
                raise DeviceError(
                    f"{self._compiler} cannot compile the reference: {error}. "
                    "`cktune doctor` says what is needed."
                )

    def candidate(
        self, kernel: Kernel, problem: AnyProblem, offset: int = 0
    ) -> Candidate | Measurement:
        """Or why there is none. `offset` is how many elements the operands are misaligned by."""
        if reason := kernel.why_not(problem):
            return Measurement(kernel.id, Status.UNSUPPORTED, reason)
        return candidate_of(kernel, self._compiled[self._source(kernel, problem)], problem, offset)

    def _source(self, kernel: Kernel, problem: AnyProblem) -> Source:
        """It may depend on anything in the problem. Equal sources are compiled only once."""
        return kernel.source(problem).retargeted(self._device.target)


def candidate_of(
    kernel: Kernel, code: Outcome, problem: AnyProblem, offset: int = 0
) -> Candidate | Measurement:
    if reason := kernel.why_not(problem):
        return Measurement(kernel.id, Status.UNSUPPORTED, reason)
    if isinstance(code, CompileError):
        excused = isinstance(code, CompilerLostError)
        return Measurement(kernel.id, Status.COMPILE_ERROR, str(code), excused=excused)
    alignments = problem._alignments(offset)
    if (plan := kernel.plan(problem, alignments)).alignment > min(alignments):
        reason = f"it needs operands aligned to {plan.alignment} bytes"
        return Measurement(kernel.id, Status.UNSUPPORTED, reason)
    return Candidate(kernel.id, (code, plan), kernel._is_users)


def environment_of(device: Device) -> Environment:
    compiler = compiler_for(device.target).version
    return Environment(device.model, device.driver, compiler, None, __version__)
