"""`vendor`: the call that a user gets without tuning, from the first library here that has one.

It is the baseline of every measurement, and a choice for the dispatcher.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from cktune.errors import NoKernelError
from cktune.kernels.candidate import Candidate
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Backend
from cktune.model.origin import Origin
from cktune.model.plan import ALIGNED, Alignments
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR
from cktune.providers.library_call import LibraryCall, library_accuracy
from cktune.providers.provider import Provider, Versions
from cktune.providers.registry import provider_named, providers, why_unusable
from cktune.runtime.device import Device

if TYPE_CHECKING:
    from cktune.runtime.executable import Executable

_ORIGIN = Origin(VENDOR, is_library=True, is_baseline=True)


class Vendor(Provider):
    origin = _ORIGIN

    def owns(self, kernel_id: str) -> bool:
        """Records of version 1 also have `vendor:N`, which was a place in a library's list."""
        return kernel_id.partition(":")[0] == VENDOR

    def joins(self, named: Collection[str], budget_seconds: float = math.nan) -> bool:
        """Whoever names a library gets the baseline to compare it with."""
        return super().joins(named) or any(provider_named(name).has_default_call for name in named)

    def why_unavailable(self, device: Device) -> str | None:
        if any(_libraries(device)):
            return None
        return "Install a build of PyTorch for this GPU to be timed beside it."

    def installed_version(self, device: Device) -> str:
        libraries = (p for p in providers() if p.has_default_call and device.backend in p.backends)
        return next(filter(None, (p.installed_version(device) for p in libraries)), "")

    def versions(self, device: Device) -> Versions:
        first = next(_libraries(device), None)
        return {first.name: first.installed_version(device)} if first else {}

    def label(self, problem: AnyProblem, device: Device) -> str:
        call = _default_call(problem, device)
        return call.name if call else VENDOR

    def resolve(self, kernel_id: str, arch: str) -> Candidate | None:
        return _DefaultCall(VENDOR, arch, _ORIGIN) if kernel_id == VENDOR else None

    def discover(
        self, problem: AnyProblem, device: Device, alignments: Alignments
    ) -> list[Candidate]:
        call = _default_call(problem, device)
        return [call] if call else []

    def stand_in(self, problem: AnyProblem, device: Device) -> AnyProblem | None:
        call = _default_call(problem, device)
        return call.stand_in(problem) if call else None


class _DefaultCall(LibraryCall):
    """`vendor` where a ranking or a command names it. The device decides whose call it is."""

    def accuracy(self, problem: AnyProblem) -> Accuracy:
        return library_accuracy(problem)

    def why_not_here(
        self, problem: AnyProblem, device: Device | None, alignments: Alignments | None
    ) -> str | None:
        """With no device to ask, the library is taken to be there."""
        if device is None:
            return None
        call = _default_call(problem, device)
        if call is None or call.stand_in(problem):
            return f"no library that is installed for {device.spec} computes it"
        return call.why_not_here(problem, device, alignments or ALIGNED)

    def executable(self, problem: AnyProblem, device: Device, alignments: Alignments) -> Executable:
        call = _default_call(problem, device)
        if call is None or call.stand_in(problem):
            raise NoKernelError(f"There is no vendor library on {device.spec} to run {problem}.")
        return call.executable(problem, device, alignments)


def is_quick_to_load(device: Device | None) -> bool:
    """Importing PyTorch takes seconds, which a predicted gain of a few percent cannot repay."""
    return device is None or device.backend is Backend.CPU or "torch" in sys.modules


def _libraries(device: Device) -> Iterator[Provider]:
    """Lazily, so that only those before the first that serves are loaded."""
    for provider in providers():
        if provider.has_default_call and not why_unusable(provider, device):
            yield provider


def _default_call(problem: AnyProblem, device: Device) -> Candidate | None:
    calls = (provider.default_call(problem, device) for provider in _libraries(device))
    return next(filter(None, calls), None)
