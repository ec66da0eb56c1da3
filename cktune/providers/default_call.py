"""The default call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cktune.errors import NoKernelError
from cktune.kernels.candidate import Candidate
from cktune.kernels.common import why_not_scalars
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR
from cktune.runtime.device import Device

# NumPy comes with these, and listing kernels should not wait for it.
if TYPE_CHECKING:
    from cktune.runtime.executable import Executable


class VendorKernel(Candidate):
    """The vendor library, where a ranking lists it."""

    id = name = VENDOR

    def __init__(self, arch: str, device: Device | None) -> None:
        """With no device to ask, the library is taken to be there."""
        self.arch, self._known_device = arch, device

    def why_not(self, problem: AnyProblem) -> str | None:
        if not problem.is_one_blas_call:
            return "the vendor library is only a baseline for it"
        if self._known_device is None:
            return problem.why_invalid()
        from cktune.providers.vendor import vendor_for

        if (vendor := vendor_for(self._known_device)) is None:
            return "PyTorch, which calls the vendor library, is not installed for this GPU"
        if vendor.equivalent(problem) != problem:
            return f"{vendor.label} does not compute these types"
        return problem.why_invalid() or why_not_scalars(problem)

    def why_not_misaligned(self, problem: AnyProblem, alignments: Alignments) -> str | None:
        device = self._known_device
        if device and self._executable(problem, device, alignments).alignment > min(alignments):
            return f"it has no kernel for an operand aligned to {min(alignments)} bytes"
        return None

    def _executable(
        self, problem: AnyProblem, device: Device, alignments: Alignments
    ) -> Executable:
        from cktune.providers.vendor import vendor_for

        if (vendor := vendor_for(device)) is None:
            raise NoKernelError(f"There is no vendor library on {device.spec} to run {problem}.")
        executable = vendor.bind(problem, alignments)
        executable.warm_up = vendor.warm_up
        return executable
