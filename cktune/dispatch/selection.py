"""Choosing a kernel for a problem. It needs no device."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from cktune.dispatch.ranking import Ranking
from cktune.errors import InputError
from cktune.kernels.kernel import Kernel, Runnable, VendorKernel
from cktune.kernels.registry import Priority, Registry
from cktune.kernels.user.key import USER_PREFIX
from cktune.model.key import KernelKey
from cktune.model.problem import Problem
from cktune.model.records import VENDOR
from cktune.runtime.device import Device

Heuristic = Callable[[Problem], Iterable[str]]


@dataclass(frozen=True)
class Selection:
    kernel: Runnable | None
    source: str | None
    """`exact` from a ranking, `heuristic` from another callable, `priority` or `first_fit`."""
    skipped: tuple[tuple[str, str], ...] = ()
    """The ranked ids that were passed over, each with the reason."""
    reason: str | None = None
    """Why there is no kernel."""


@cache
def _shipped(arch: str) -> Registry:
    registry = Registry("shipped")
    registry.register_set("default", arch, Priority.LOW)
    return registry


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
        self._vendor = VendorKernel(arch, device)

    def find(self, name: str) -> Runnable | None:
        if name == VENDOR:
            return self._vendor
        if (kernel := self.registry.lookup(name, self._arch)) or not self._open_ended:
            return kernel
        try:
            return Kernel(KernelKey.parse(name, self._arch))
        except InputError:
            return None

    def select(
        self, problem: Problem, heuristic: Heuristic | None, alignment: int | None = None
    ) -> Selection:
        """`alignment`, where it is known, is the most that all three addresses share."""
        if reason := problem.why_invalid():
            return Selection(None, None, reason=reason)
        skipped = []
        for name in _ranked(heuristic, problem):
            kernel = self.find(name)
            if kernel is None and name.startswith(USER_PREFIX):
                warnings.warn(
                    f"{name} is ranked for {problem}, but its kernel set is not loaded. "
                    "Pass it with --set, or to Registry.register_set.",
                    stacklevel=1,
                )
            if reason := _obstacle(kernel, problem, alignment):
                skipped.append((name, reason))
            else:
                source = "exact" if isinstance(heuristic, Ranking) else "heuristic"
                return Selection(kernel, source, tuple(skipped))
        reasons = []
        for fitting, priority in self._first_fit(problem):
            if (reason := _obstacle(fitting, problem, alignment)) is None:
                return Selection(
                    fitting,
                    "priority" if priority is Priority.HIGH else "first_fit",
                    tuple(skipped),
                )
            reasons.append(reason)
        return Selection(
            None, None, tuple(skipped), reasons[0] if reasons else unserved(problem, self._arch)
        )

    def _first_fit(self, problem: Problem) -> Iterator[tuple[Kernel, Priority]]:
        """The shipped set is expanded only if the registry has nothing."""
        yield from self._computing(self.registry, problem)
        if self._open_ended:
            yield from self._computing(_shipped(self._arch), problem)

    def _computing(self, registry: Registry, problem: Problem) -> list[tuple[Kernel, Priority]]:
        return [
            (k, p) for k, p in registry.entries() if k.arch == self._arch and k.computes(problem)
        ]


def unserved(problem: Problem, arch: str) -> str:
    types = (
        problem.dtype
        if problem.dtype is problem.b_dtype
        else f"{problem.dtype} x {problem.b_dtype}"
    )
    wanted = f"{types} {problem.layout} with {problem.out_dtype} output"
    return f"none of the {arch} kernels computes {wanted}"


def _ranked(heuristic: Heuristic | None, problem: Problem) -> Iterable[str]:
    names = heuristic(problem) if heuristic else None
    return [names] if isinstance(names, str) else map(str, names or ())


def _obstacle(kernel: Runnable | None, problem: Problem, alignment: int | None) -> str | None:
    if kernel is None:
        return "it is not registered"
    reason = kernel.why_not(problem)
    if not reason and alignment and isinstance(kernel, Kernel):
        needed = kernel.plan(problem).alignment
        if needed > alignment:
            return f"it needs operands aligned to {needed} bytes, and one is aligned to {alignment}"
    return reason
