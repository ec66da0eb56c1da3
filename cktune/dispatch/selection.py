"""Choosing a kernel for a problem. It needs no device."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from cktune.dispatch.heuristic import Library, Model
from cktune.dispatch.ranking import Ranking, shipped_ranking
from cktune.dispatch.terms import Machine, Traits
from cktune.errors import InputError
from cktune.kernels.candidate import Candidate
from cktune.kernels.kernel import Kernel
from cktune.kernels.registry import Priority, Registry
from cktune.kernels.sets import KernelSet
from cktune.kernels.user.key import USER_PREFIX
from cktune.model.key import KernelKey
from cktune.model.plan import Alignments
from cktune.model.problem_base import Variant
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR
from cktune.providers.default_call import VendorKernel
from cktune.runtime.device import Device

Heuristic = Callable[[AnyProblem], Iterable[str]]
Veto = Callable[[Kernel, AnyProblem], str | None]
"""Gives a reason to pass over a user's kernel that claims to run the problem, or None."""

_MOST_SKIPPED = 8
_UNRANKED = "priority", "first_fit"


@dataclass(frozen=True)
class Selection:
    kernel: Candidate | None
    source: str | None
    """`exact`, `transferred`, `model`, `analytic`, `heuristic`, `priority` or `first_fit`."""
    skipped: tuple[tuple[str, str], ...] = ()
    """The first ranked ids that were passed over, each with the reason."""
    reason: str | None = None
    """Why there is no kernel."""
    shipped: bool = False
    """Whether cktune's own knowledge chose, rather than the caller's ranking or registry."""


class _Offer(NamedTuple):
    source: str
    name: str
    time: float | None = None
    """Microseconds where it was measured, and where predicted a multiple of the best's."""
    shipped: bool = False


@cache
def _default_kernels(arch: str, variant: Variant) -> Registry:
    registry = Registry("shipped")
    for key in KernelSet.load("default").narrowed(arch, variant):
        registry.register_kernel(Kernel(key), Priority.LOW)
    return registry


@cache
def _analytic(arch: str, variant: Variant, units: int | None) -> Model:
    traits = {kernel.id: Traits.of_key(kernel.key) for kernel in _default_kernels(arch, variant)}
    library = Library.of(Machine.of(arch, variant.dtype, units), traits, arch)
    return Model({variant: library} if traits else {})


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
    ) -> None:
        self.registry = Registry.default() if registry is None else registry
        self._open_ended, self._arch = registry is None or not closed, arch
        self._vendor, self._device = VendorKernel(arch, device), device.model if device else None
        self._parsed: dict[str, Kernel | None] = {}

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
            reason = _obstacle(kernel, problem, alignments)
            if not reason and veto and isinstance(kernel, Kernel) and kernel._is_users:
                reason = veto(kernel, problem)
            if not reason:
                return Selection(kernel, source, tuple(skipped.items()), shipped=shipped)
            if kernel is None and name.startswith(USER_PREFIX):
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
        winner: _Offer | None = None
        for offer in self._offers(problem, heuristic, True):
            reason = _obstacle(self.find(offer.name), problem, None)
            if not (winner or reason):
                winner = offer
            elif winner is None or offer.name != winner.name:
                if len(lost) == count:
                    break
                lost.setdefault(offer.name, reason or _defeat(offer, winner))
        return lost

    def _offers(
        self, problem: AnyProblem, heuristic: Heuristic | None, guided: bool
    ) -> Iterator[_Offer]:
        """In order of preference, and lazily: most calls need only the first."""
        faulty = heuristic.faulty.get(problem, ()) if isinstance(heuristic, Ranking) else ()
        offers = self._all_offers(problem, heuristic, guided)
        return (offer for offer in offers if offer.name not in faulty)

    def _all_offers(
        self, problem: AnyProblem, heuristic: Heuristic | None, guided: bool
    ) -> Iterator[_Offer]:
        if isinstance(heuristic, Ranking):
            yield from self._ranked(heuristic, problem, shipped=False)
        elif heuristic:
            names = heuristic(problem) or ()
            yield from (
                _Offer("heuristic", str(n)) for n in ([names] if isinstance(names, str) else names)
            )
        for kernel, priority in self.registry.entries():
            if kernel.arch == self._arch and kernel.computes(problem):
                yield _Offer("priority" if priority is Priority.HIGH else "first_fit", kernel.id)
        if not self._open_ended:
            return
        if guided and (heuristic is None or isinstance(heuristic, Ranking)):
            if ranking := shipped_ranking(self._arch):
                yield from self._ranked(ranking, problem, shipped=True)
            units = self._device.compute_units if self._device else None
            for name, time in _analytic(self._arch, problem.variant, units).ranked(problem):
                yield _Offer("analytic", name, time, shipped=True)
        for kernel in _default_kernels(self._arch, problem.variant):
            yield _Offer("first_fit", kernel.id, shipped=True)

    def _ranked(self, ranking: Ranking, problem: AnyProblem, shipped: bool) -> Iterator[_Offer]:
        source = "exact" if self._device in (None, ranking.device) else "transferred"
        if entry := ranking.entries.get(problem):
            yield from (
                _Offer(source, name, time, shipped) for name, time in entry.times_us.items()
            )
        if ranking.model:
            units = self._device.compute_units if self._device else None
            for name, time in ranking.model.ranked(problem, units):
                # An id that was borrowed from another layout may not be legal in this one.
                if not shipped or self.find(name):
                    yield _Offer("model", name, time, shipped)


def unserved(problem: AnyProblem, arch: str) -> str:
    return f"none of the {arch} kernels computes {problem.variant}"


def _defeat(offer: _Offer, winner: _Offer | None) -> str:
    assert winner
    if (offer.source, offer.shipped) != (winner.source, winner.shipped):
        return f"it is only a choice by {offer.source}, which comes after {winner.source}"
    if not (offer.time and winner.time):
        return "it comes later in the order"
    if offer.source in ("exact", "transferred"):
        return f"it took {offer.time:g} µs, against {winner.time:g}"
    return f"it is predicted to take {offer.time / winner.time:.3f} times as long"


def _obstacle(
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
