"""Choosing a kernel for a problem. It needs no device."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cktune.dispatch.preference import MEASURED, NEARBY, Heuristic, Offer, Preference
from cktune.dispatch.ranking import Ranking
from cktune.kernels.candidate import Candidate
from cktune.kernels.registry import Registry
from cktune.model.arch import DeviceModel
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.providers.default_call import is_quick_to_load
from cktune.providers.registry import origin_of, resolve
from cktune.runtime.device import Device

Veto = Callable[[Candidate, AnyProblem], str | None]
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
        self._device = device
        self._resolved: dict[str, Candidate | None] = {}
        self._reported_missing: set[str] = set()
        self.preference = Preference(
            self.registry, arch, device.model if device else model, self._open_ended, self._can_run
        )

    def find(self, name: str) -> Candidate | None:
        """A closed registry keeps out the kernels that cktune ships, and not the libraries."""
        if kernel := self.registry.lookup(name, self._arch):
            return kernel
        if not (self._open_ended or origin_of(name).is_library):
            return None
        if name not in self._resolved:
            self._resolved[name] = resolve(name, self._arch)
        return self._resolved[name]

    def select(
        self,
        problem: AnyProblem,
        heuristic: Heuristic | None,
        alignments: Alignments | None = None,
        *,
        guided: bool = True,
        libraries: bool = True,
        veto: Veto | None = None,
    ) -> Selection:
        """Unless `guided`, it is first fit even among the shipped kernels."""
        if reason := problem.why_invalid():
            return Selection(None, None, reason=reason)
        skipped: dict[str, str] = {}
        last_reason = None
        for offer in self._offers(problem, heuristic, guided, libraries):
            source, name, _, shipped = offer
            kernel = self.find(name)
            reason = self._obstacle(offer, problem, heuristic, alignments)
            if not reason and veto and kernel and kernel.origin.is_user_code:
                reason = veto(kernel, problem)
            if not reason:
                return Selection(kernel, source, tuple(skipped.items()), shipped=shipped)
            is_missing = kernel is None and origin_of(name).is_user_code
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
            reason = self._obstacle(offer, problem, heuristic, None)
            if not (winner or reason):
                winner = offer
            elif winner is None or offer.name != winner.name:
                if len(lost) == count:
                    break
                lost.setdefault(offer.name, reason or _defeat(offer, winner))
        return lost

    def _offers(
        self, problem: AnyProblem, heuristic: Heuristic | None, guided: bool, libraries: bool = True
    ) -> Iterator[Offer]:
        """Leaves out the guesses that are not worth reporting as passed over."""
        for offer in self.preference.offers(problem, heuristic, guided):
            is_library = origin_of(offer.name).is_library
            if is_library and not libraries:
                is_here = False
            elif is_library and offer.source == NEARBY:
                is_here = is_quick_to_load(self._device) and self._can_run(offer.name, problem)
            elif offer.source == "model" and offer.shipped:
                # An id that was borrowed from another layout may not be legal in this one.
                is_here = self.find(offer.name) is not None
            else:
                is_here = True
            if is_here:
                yield offer

    def _obstacle(
        self,
        offer: Offer,
        problem: AnyProblem,
        heuristic: Heuristic | None,
        alignments: Alignments | None,
    ) -> str | None:
        if offer.source in MEASURED and isinstance(heuristic, Ranking) and self._device:
            entry = heuristic.entries.get(problem)
            if entry and (reason := entry.why_stale(offer.name, self._device)):
                return reason
        return why_unfit(self.find(offer.name), problem, alignments, self._device)

    def _can_run(self, name: str, problem: AnyProblem) -> bool:
        return why_unfit(self.find(name), problem, None, self._device) is None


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
    kernel: Candidate | None,
    problem: AnyProblem,
    alignments: Alignments | None,
    device: Device | None = None,
) -> str | None:
    if kernel is None:
        return "it is not registered"
    return kernel.why_not(problem) or kernel.why_not_here(problem, device, alignments)
