"""Choosing a kernel for a problem. It needs no device."""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cktune.dispatch.preference import MEASURED, NEARBY, Heuristic, Offer, Preference
from cktune.errors import InputError
from cktune.kernels.candidate import Candidate
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import KernelKey
from cktune.kernels.registry import Registry
from cktune.kernels.user.key import USER_PREFIX
from cktune.model.arch import Backend, DeviceModel
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR
from cktune.providers.default_call import VendorKernel
from cktune.runtime.device import Device

Veto = Callable[[Kernel, AnyProblem], str | None]
"""Gives a reason to pass over a user's kernel that claims to run the problem, or None."""

_MOST_SKIPPED = 8
_UNRANKED = "priority", "first_fit"


@dataclass(frozen=True)
class Selection:
    kernel: Candidate | None
    source: str | None
    """Where the choice came from, such as `exact` or `model`. docs/tuning.md lists them all."""
    skipped: tuple[tuple[str, str], ...] = ()
    """The first ranked ids that were passed over, each with the reason."""
    reason: str | None = None
    """Why there is no kernel."""
    shipped: bool = False
    """Whether cktune's own knowledge chose, rather than the caller's ranking or registry."""


class Selector:
    """Chooses among a registry's kernels for one architecture.

    With no registry it takes the default one, and behind that every kernel that cktune ships.
    Those also stand behind a registry that is not `closed`.
    """

    def __init__(
        self,
        registry: Registry | None,
        arch: str,
        device: Device | None = None,
        closed: bool = True,
        model: DeviceModel | None = None,
    ) -> None:
        """`model` describes the device to choose for, where that is not at hand."""
        self.registry = Registry.default() if registry is None else registry
        self._open_ended, self._arch = registry is None or not closed, arch
        self._vendor, self._device = VendorKernel(arch, device), device
        self._parsed: dict[str, Kernel | None] = {}
        self._reported_missing: set[str] = set()
        self.preference = Preference(
            self.registry, arch, device.model if device else model, self._open_ended, self._can_run
        )

    def find(self, name: str) -> Candidate | None:
        if name == VENDOR:
            return self._vendor
        if (kernel := self.registry.lookup(name, self._arch)) or not self._open_ended:
            return kernel
        if name not in self._parsed:
            try:
                self._parsed[name] = Kernel(KernelKey.parse(name, self._arch))
            except InputError:
                self._parsed[name] = None
        return self._parsed[name]

    def select(
        self,
        problem: AnyProblem,
        heuristic: Heuristic | None,
        alignments: Alignments | None = None,
        *,
        guided: bool = True,
        vendor: bool = True,
        veto: Veto | None = None,
    ) -> Selection:
        """Unless `guided`, it is first fit even among the shipped kernels."""
        if reason := problem.why_invalid():
            return Selection(None, None, reason=reason)
        skipped: dict[str, str] = {}
        last_reason = None
        for source, name, _, shipped in self._offers(problem, heuristic, guided):
            if name == VENDOR and not vendor:
                continue
            kernel = self.find(name)
            reason = why_unfit(kernel, problem, alignments)
            if not reason and veto and isinstance(kernel, Kernel) and kernel._is_users:
                reason = veto(kernel, problem)
            if not reason:
                return Selection(kernel, source, tuple(skipped.items()), shipped=shipped)
            is_missing = kernel is None and name.startswith(USER_PREFIX)
            if is_missing and name not in self._reported_missing:
                self._reported_missing.add(name)
                warnings.warn(
                    f"{name} is ranked for {problem}, but its kernel set is not loaded. "
                    "Pass it with --set, or to Registry.register_set.",
                    stacklevel=1,
                )
            if source in _UNRANKED:
                last_reason = last_reason or reason
            elif len(skipped) < _MOST_SKIPPED:
                skipped[name] = reason
        reason = last_reason or unserved(problem, self._arch)
        return Selection(None, None, tuple(skipped.items()), reason)

    def rivals(
        self, problem: AnyProblem, heuristic: Heuristic | None, count: int
    ) -> dict[str, str]:
        """The kernels that stood nearest to the choice, each with why it lost."""
        lost: dict[str, str] = {}
        winner: Offer | None = None
        for offer in self._offers(problem, heuristic, True):
            reason = why_unfit(self.find(offer.name), problem, None)
            if not (winner or reason):
                winner = offer
            elif winner is None or offer.name != winner.name:
                if len(lost) == count:
                    break
                lost.setdefault(offer.name, reason or _defeat(offer, winner))
        return lost

    def _offers(
        self, problem: AnyProblem, heuristic: Heuristic | None, guided: bool
    ) -> Iterator[Offer]:
        """Leaves out the guesses that are not worth reporting as passed over."""
        for offer in self.preference.offers(problem, heuristic, guided):
            if offer.source == NEARBY and offer.name == VENDOR:
                is_here = self._is_library_loaded() and self._vendor.supports(problem)
            elif offer.source == "model" and offer.shipped:
                # An id that was borrowed from another layout may not be legal in this one.
                is_here = self.find(offer.name) is not None
            else:
                is_here = True
            if is_here:
                yield offer

    def _can_run(self, name: str, problem: AnyProblem) -> bool:
        return why_unfit(self.find(name), problem, None) is None

    def _is_library_loaded(self) -> bool:
        """Importing PyTorch takes seconds, which a predicted gain of a few percent cannot repay."""
        return self._device is None or self._device.backend is Backend.CPU or "torch" in sys.modules


def unserved(problem: AnyProblem, arch: str) -> str:
    return f"none of the {arch} kernels computes {problem.variant}"


def _defeat(offer: Offer, winner: Offer | None) -> str:
    assert winner
    are_predicted = {offer.source, winner.source} <= {NEARBY, "model", "analytic"}
    if are_predicted and winner.source == NEARBY:
        return "the times of nearby problems favour the winner"
    is_same_tier = (offer.source, offer.shipped) == (winner.source, winner.shipped)
    if not (is_same_tier or (are_predicted and offer.source == NEARBY)):
        return f"it is only a choice by {offer.source}, which comes after {winner.source}"
    if not (offer.time and winner.time):
        return "it comes later in the order"
    if offer.source in MEASURED:
        return f"it took {offer.time:g} µs, against {winner.time:g}"
    return f"it is predicted to take {offer.time / winner.time:.3f} times as long"


def why_unfit(
    kernel: Candidate | None, problem: AnyProblem, alignments: Alignments | None
) -> str | None:
    if kernel is None:
        return "it is not registered"
    reason = kernel.why_not(problem)
    if not reason and alignments and isinstance(kernel, Kernel):
        needed, least = kernel.plan(problem, alignments).alignment, min(alignments)
        if needed > least:
            return f"it needs operands aligned to {needed} bytes, and one is aligned to {least}"
    if not reason and alignments and isinstance(kernel, VendorKernel) and min(alignments) < 16:
        return kernel.why_not_misaligned(problem, alignments)
    return reason
