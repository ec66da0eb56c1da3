"""Which kernels a run tries on each problem."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING

from cktune.errors import InputError
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import DependentLaunch, KernelKey
from cktune.kernels.registry import Registry
from cktune.kernels.sets import KernelSet, distinct
from cktune.kernels.user.key import USER_PREFIX
from cktune.model.operation_registry import default_op_for, operation_names
from cktune.model.problem_base import Variant
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType, Layout

# NumPy comes with these, and listing kernels should not wait for it.
if TYPE_CHECKING:
    from cktune.dispatch.ranking import Ranking
    from cktune.dispatch.selection import Selector

CandidateSource = Callable[[AnyProblem], Sequence[Kernel]]
"""Gives the kernels that a run tries on a problem."""


def kernels_of_sets(
    sets: Sequence[KernelSet],
    arch: str,
    dtype: str | None = None,
    layout: str | None = None,
    op: str | None = None,
) -> list[Kernel]:
    """With no `op`, a layout implies its default one."""
    if layout and not op:
        op = default_op_for(Layout(layout))
    keys = []
    for kernel_set in sets:
        if arch not in kernel_set.archs:
            raise InputError(
                f"The kernel set {kernel_set.name} has nothing for {arch}, only for "
                f"{', '.join(kernel_set.archs)}. Choose another set or device."
            )
        keys += kernel_set.expand(arch, op=op, dtype=dtype, layout=layout)
    return [Kernel(key) for key in distinct(keys)]


def bare_id(name: str) -> str:
    """A kernel's name is its id behind its operation's name."""
    kind, _, rest = name.partition("_")
    return rest if kind in operation_names() else name


def of_type(kernels: Sequence[Kernel], dtype: str | None, layout: str | None) -> list[Kernel]:
    """None keeps all. Where nothing rounds to tf32, the kernels for fp32 serve."""
    if dtype and DataType(dtype) not in {kernel.key.signature.dtype for kernel in kernels}:
        dtype = DataType(dtype).stored
    return [
        kernel
        for kernel in kernels
        if (dtype is None or kernel.key.signature.dtype is DataType(dtype))
        and (layout is None or kernel.key.signature.layout is Layout(layout))
    ]


@dataclass(frozen=True)
class KernelChoice:
    """What `--set`, `--kernel` and `--ranking` say.

    Beside ids or a ranking, the sets only lend their users' kernels, whose ids do not parse.
    """

    arch: str
    sets: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    ranking: str | None = None

    def __post_init__(self) -> None:
        if self.ids and self.ranking:
            raise InputError("--kernel and --ranking each choose the kernels. Give only one.")

    @cached_property
    def loaded_sets(self) -> list[KernelSet]:
        return [KernelSet.load(source) for source in self.sets or ["default"]]

    @cached_property
    def selector(self) -> Selector:
        from cktune.dispatch.selection import Selector

        registry = Registry()
        if self.sets:
            for kernel in kernels_of_sets(self.loaded_sets, self.arch):
                if kernel._is_users:
                    registry.register_kernel(kernel)
        return Selector(registry, self.arch, closed=False)

    def named(self, name: str) -> Kernel:
        identifier = bare_id(name)
        if not identifier.startswith(USER_PREFIX):
            return Kernel(KernelKey.parse(identifier, self.arch))
        if kernel := self.selector.registry.lookup(identifier, self.arch):
            return kernel
        raise InputError(
            f"No kernel set here has {identifier} for {self.arch}. Name its set with --set; "
            "`cktune list --set SET` prints the ids."
        )

    def kernels(
        self, dtype: str | None = None, layout: str | None = None, op: str | None = None
    ) -> list[Kernel]:
        """Every kernel that the options name, whatever the problem."""
        if self.ids:
            return [self.named(name) for name in dict.fromkeys(self.ids)]
        if self.ranking:
            problems = self.loaded_ranking.problems
            return list({k.id: k for problem in problems for k in self._pick(problem)}.values())
        return kernels_of_sets(self.loaded_sets, self.arch, dtype, layout, op)

    def candidate_source(self, lenient: bool = False) -> CandidateSource:
        """A set's kernels of other types and layouts are not candidates, and go unreported.

        If `lenient`, an id that names no kernel is left out instead of refused.
        """
        if self.ranking:
            _ = self.loaded_ranking
            return self._pick
        if self.ids:
            found = map(self.selector.find, map(bare_id, self.ids))
            named = [k for k in found if isinstance(k, Kernel)] if lenient else self.kernels()
            return lambda problem: named
        _ = self.loaded_sets
        computing = cache(self.computing)
        return lambda problem: computing(problem.variant)

    def computing(self, variant: Variant) -> list[Kernel]:
        """The sets' kernels for it, or else their variants for its types of B and C."""
        listed = self.kernels(variant.dtype, variant.layout, variant.op)
        return [kernel for kernel in listed if kernel.variant == variant] or [
            Kernel(key) for each in self.loaded_sets for key in each.narrowed(self.arch, variant)
        ]

    @cached_property
    def loaded_ranking(self) -> Ranking:
        from cktune.dispatch.ranking import Ranking, check_arch

        ranking = Ranking.load(str(self.ranking))
        check_arch(ranking, self.arch)
        return ranking

    def ranks(self, problem: AnyProblem) -> bool:
        """Whether the ranking has an entry for the problem, with a kernel that can run it."""
        entry = self.loaded_ranking.entries.get(problem) if self.ranking else None
        found = map(self.selector.find, entry.times_us if entry else ())
        return any(isinstance(kernel, Kernel) and kernel.supports(problem) for kernel in found)

    def _pick(self, problem: AnyProblem) -> list[Kernel]:
        """The dispatcher's pick, short of the vendor library, which is timed beside it anyway."""
        kernel = self.selector.select(problem, self.loaded_ranking, vendor=False).kernel
        return [kernel] if isinstance(kernel, Kernel) else []


def with_incumbent(
    candidates_for: CandidateSource, ranking: Ranking, selector: Selector
) -> CandidateSource:
    """The kernel that a ranking already holds races too, so a narrower run cannot displace it."""

    def joined(problem: AnyProblem) -> list[Kernel]:
        name = ranking.incumbent(problem) or ""
        if isinstance(kernel := selector.find(name), Kernel):
            return [*candidates_for(problem), kernel]
        warn_of_absence(name, problem)
        return list(candidates_for(problem))

    return joined


def warn_of_absence(incumbent: str, problem: AnyProblem) -> None:
    if incumbent.startswith(USER_PREFIX):
        warnings.warn(
            f"{incumbent} is ranked for {problem}. It keeps that place, since it cannot "
            "race unless --set names its kernel set.",
            stacklevel=1,
        )


def without_dependent_launch(candidates_for: CandidateSource) -> CandidateSource:
    def plain(kernel: Kernel) -> Kernel:
        if kernel.key.fields["dependent_launch"] is DependentLaunch.OFF:
            return kernel
        return Kernel(kernel.key.replace(dependent_launch=DependentLaunch.OFF, prefetch=0))

    return lambda problem: [plain(kernel) for kernel in candidates_for(problem)]
