"""A candidate: any kernel that can be asked about a problem, run and checked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from typing import TYPE_CHECKING

from cktune.errors import NoKernelError
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.runtime.device import Device
from cktune.runtime.discovery import device_for, open_device

# NumPy comes with these, and listing kernels should not wait for it.
if TYPE_CHECKING:
    from cktune.runtime.executable import Executable
    from cktune.runtime.operand_order import DTensors, Scales
    from cktune.runtime.operands import Operand, Stream
    from cktune.verify.validation import Validation


class Candidate(ABC):
    """What the dispatcher can choose: one of cktune's kernels, or the vendor library."""

    id: str
    name: str
    arch: str

    @abstractmethod
    def why_not(self, problem: AnyProblem) -> str | None:
        """The reason that it cannot run the problem, or None."""

    @abstractmethod
    def _executable(
        self, problem: AnyProblem, device: Device, alignments: Alignments
    ) -> Executable: ...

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
    return kernel._executable(problem, device, alignments)
