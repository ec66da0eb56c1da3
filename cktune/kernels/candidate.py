"""A candidate: any kernel that can be asked about a problem, run and checked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from typing import TYPE_CHECKING

from cktune.errors import NoKernelError
from cktune.model.accuracy import Accuracy
from cktune.model.origin import Origin
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.model.source import CodeObject, Source
from cktune.runtime.device import Device
from cktune.runtime.discovery import device_for, open_device
from cktune.runtime.launcher import compiled_with_launcher
from cktune.runtime.program import Program

# NumPy comes with these, and listing kernels should not wait for it.
if TYPE_CHECKING:
    from cktune.runtime.executable import Executable
    from cktune.runtime.operand_order import DTensors, Scales
    from cktune.runtime.operands import Operand, Stream
    from cktune.verify.validation import Validation


class Candidate(ABC):
    """A kernel of any provider, which a run can measure and the dispatcher can choose."""

    id: str
    name: str
    arch: str
    origin: Origin
    compile_seconds = 0.0
    """How much longer its first launch may take, where that runs a JIT compiler."""

    @abstractmethod
    def why_not(self, problem: AnyProblem) -> str | None:
        """The reason that it cannot run the problem, or None. It needs no device."""

    def why_not_here(
        self, problem: AnyProblem, device: Device | None, alignments: Alignments | None
    ) -> str | None:
        """Why it cannot run a problem that it supports on this device, or on such operands.

        Either may be unknown. This may load a library, but compiles nothing.
        """
        return None

    def accuracy(self, problem: AnyProblem) -> Accuracy:
        """Its results are held to the error bound that follows from this."""
        return Accuracy.FULL

    def stand_in(self, problem: AnyProblem) -> AnyProblem | None:
        """A like problem that it is timed on instead, as a baseline that cannot be dispatched."""
        return None

    def source(self, problem: AnyProblem | None = None) -> Source | None:
        """What must be compiled before `build`, if anything."""
        return None

    @abstractmethod
    def build(
        self, problem: AnyProblem, alignments: Alignments, code: CodeObject | None
    ) -> Program:
        """`code` is its compiled source, if it has one.

        Raises NoKernelError for a refusal that only the compiled code can give.
        """

    def executable(self, problem: AnyProblem, device: Device, alignments: Alignments) -> Executable:
        """Compiles, builds and loads it in this process."""
        source = self.source(problem)
        code = compiled_with_launcher(source.retargeted(device.target)) if source else None
        return self.build(problem, alignments, code).load(device)

    def supports(self, problem: AnyProblem) -> bool:
        return self.why_not(problem) is None

    def run(
        self,
        a: Operand,
        b: Operand,
        c: Operand,
        problem: AnyProblem,
        stream: Stream = None,
        *,
        scales: Scales = None,
        d_tensors: DTensors = None,
        device: str | None = None,
    ) -> float:
        """Computes C, waits, and returns the milliseconds. For many calls, use a Dispatcher."""
        from cktune.runtime.executable import PreparedCall
        from cktune.runtime.workspaces import Workspaces

        target = self._device(device)
        call = PreparedCall(
            problem, target, partial(bind, self, problem, target), Workspaces(target)
        )
        return call.run(call.order.by_position(a, b, c, scales, d_tensors), stream)

    def validate(
        self,
        a: Operand,
        b: Operand,
        c: Operand,
        problem: AnyProblem,
        tolerance: float | None = None,
        *,
        old_c: Operand | None = None,
        scales: Scales = None,
        d_tensors: DTensors = None,
        stream: Stream = None,
        device: str | None = None,
    ) -> Validation:
        """Checks a finished C, as `Dispatcher.validate` does."""
        from cktune.runtime.operand_order import OperandOrder
        from cktune.verify.verifier import validate_operands

        operands = OperandOrder(problem.checked()).by_position(a, b, c, scales, d_tensors)
        return validate_operands(self._device(device), problem, operands, tolerance, old_c, stream)

    def _device(self, spec: str | None) -> Device:
        return device_for(self.arch) if spec is None else open_device(spec)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} for {self.arch}>"


def bind(
    kernel: Candidate, problem: AnyProblem, device: Device, alignments: Alignments
) -> Executable:
    """Compiles the kernel if need be, and readies it for the problem."""
    if kernel.arch != device.model.arch:
        raise NoKernelError(
            f"{kernel.id} is for {kernel.arch}, and {device.spec} is {device.model.arch}."
        )
    if reason := kernel.why_not(problem):
        raise NoKernelError(f"{kernel.id} cannot run {problem}: {reason}.")
    return kernel.executable(problem, device, alignments)
